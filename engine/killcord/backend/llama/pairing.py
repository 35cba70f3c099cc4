"""Which models can guess for which, and what drafts are expected to cost before any has been timed."""

import llama_cpp

from killcord.backend.llama.model import LlamaModel
from killcord.backend.llama.params import DRAFT_BATCH
from killcord.backend.protocol import DraftTraits
from killcord.values.errors import ModelError

# Other files can have such layers too, but llama.cpp has no graph for them.
_WITH_HEADS = (
    *("bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe", "glm5-next"),
    *("hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "step35"),
)
_ASSISTANTS = {"gemma4-assistant": "gemma4"}  # heads with an architecture of their own, and their model's
_MOST_PADDING = 512  # tokens by which the sizes of one family round its vocabulary up differently
# A step's time grows about as its tokens to this power, by whether it is on a GPU and whether it has experts.
_EXPONENTS = {(False, False): 0.6, (False, True): 0.8, (True, False): 0.25, (True, True): 0.5}
_CALL_COST = 0.03  # of a step, for any call of a proposer


def has_head(model: LlamaModel) -> bool:
    """Its metadata may count a head that was left out of the file."""
    return _may_have_head(model) and f"blk.{_layers(model)}.nextn.eh_proj.weight" in model.files.tensors


def is_only_a_head(model: LlamaModel) -> bool:
    norms = ("blk.0.attn_norm.weight", "blk.0.hc_attn_norm.weight")
    lacks_trunk = _may_have_head(model) and not any(norm in model.files.tensors for norm in norms)
    return lacks_trunk or model.architecture in _ASSISTANTS


def check(model: LlamaModel, guesser: LlamaModel) -> None:
    if is_only_a_head(guesser):
        its_model = _ASSISTANTS.get(guesser.architecture, guesser.architecture)
        widths = {llama_cpp.llama_model_n_embd_out(one.handle) for one in (model, guesser)}
        is_whole = guesser.architecture in _ASSISTANTS or has_head(guesser)
        if its_model != model.architecture or len(widths) > 1 or not is_whole:
            raise ModelError(f"{guesser.name} is the MTP head of another model than {model.name}")
    elif not (guesser.generates_text and guesser.can_fork):
        raise ModelError(f"{guesser.name} ({guesser.description}) cannot be a draft model")
    if difference := _vocabulary_difference(model, guesser):
        raise ModelError(
            f"{guesser.name} cannot draft for {model.name}, since their vocabularies differ: {difference}. "
            "Give a smaller model of the same family."
        )


def cost(model: LlamaModel, guesser: LlamaModel) -> float:
    """Of one guessed token, in steps. Both are bound by reading their weights."""
    if guesser is model or (is_only_a_head(guesser) and has_head(guesser)):
        output = model.vocabulary * llama_cpp.llama_model_n_embd(model.handle)
        return float(_CALL_COST + 1 / _layers(model) + output / llama_cpp.llama_model_n_params(model.handle))
    return _CALL_COST + guesser.size / model.size


def draft_traits(
    model: LlamaModel, context: llama_cpp.llama_context_p, mark_ids: range, *, all_on_gpu: bool
) -> DraftTraits:
    # On the CPU each token reads the cells anew, as it does the weights. A hybrid has few.
    cell_bytes = 2 * model.kv_values_per_token / (1 if model.attends_to_everything else 4)
    is_limited = model.stateful or not model.can_fork
    return DraftTraits(
        batch=DRAFT_BATCH,
        exponent=_EXPONENTS[all_on_gpu, model.expert_share < 1],
        cell_cost=0 if all_on_gpu else cell_bytes / model.size,
        rollback=llama_cpp.llama_n_rs_seq(context) if is_limited else None,
        mark_ids=mark_ids,
    )


def _vocabulary_difference(*models: LlamaModel) -> str | None:
    """Control tokens may differ, as between a base model and one that was tuned for chat."""
    vocabs = [llama_cpp.llama_model_get_vocab(model.handle) for model in models]
    if not all(vocabs) or len({llama_cpp.llama_vocab_type(vocab) for vocab in vocabs}) > 1:
        return "they are of different kinds"
    sizes = [llama_cpp.llama_vocab_n_tokens(vocab) for vocab in vocabs]
    if max(sizes) - min(sizes) > _MOST_PADDING:
        return f"one has {sizes[0]} tokens and the other {sizes[1]}"
    for token in range(min(sizes)):
        own, other = (llama_cpp.llama_vocab_get_text(vocab, token) for vocab in vocabs)
        if own != other and any(
            llama_cpp.llama_vocab_get_attr(vocab, token) & llama_cpp.LLAMA_TOKEN_ATTR_NORMAL
            for vocab in vocabs
        ):
            texts = (text.decode(errors="replace") for text in (own, other))
            return "token {} is {!r} in one and {!r} in the other".format(token, *texts)
    return None


def _may_have_head(model: LlamaModel) -> bool:
    return model.architecture in _WITH_HEADS and llama_cpp.llama_model_n_layer_nextn(model.handle) > 0


def _layers(model: LlamaModel) -> int:
    return int(llama_cpp.llama_model_n_layer(model.handle))
