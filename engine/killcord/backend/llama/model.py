"""Loading a GGUF's weights, and reading what it says about itself."""

import ctypes
import os

import llama_cpp

from killcord.backend.llama.files import ModelFiles
from killcord.backend.llama.logs import captured_errors
from killcord.backend.llama.tokenizer import LlamaTokenizer
from killcord.backend.llama.wordpiece import STRIP_ACCENTS_KEY, WordPieceTokenizer
from killcord.values.errors import ModelError
from killcord.values.observer import Progress, Report
from killcord.values.settings import Settings

# Their memory is indexed or compressed, and llama.cpp does not copy a part of it.
_UNFORKABLE = ("glm5-next", "qwen4exp", "kimi-k31", "deepseek4", "deepseek41")
_MAPPING_MODES = (
    llama_cpp.LLAMA_LOAD_MODE_AUTO,
    llama_cpp.LLAMA_LOAD_MODE_MMAP,
    llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
)
_LONGEST_WORD = 100  # BERT's own
_POOLINGS = ("1", "2", "3")  # mean, first token, last token


class LlamaModel:
    def __init__(
        self, name: str, files: ModelFiles, params: llama_cpp.llama_model_params, report: Report | None
    ) -> None:
        """Without a `report`, no weights are read: it only tells its sizes."""
        self.name = name
        self.files = files
        stopped: list[BaseException] = []

        def on_progress(fraction: float, _: object) -> bool:
            try:
                files.check(afresh=True)
                if report:
                    report(Progress(f"Loading {name}", int(fraction * files.size), files.size))
            except BaseException as reason:  # It cannot be raised through llama.cpp's frames.
                stopped.append(reason)
            return not stopped

        if not files.mapped and params.load_mode == llama_cpp.LLAMA_LOAD_MODE_AUTO:
            params.load_mode, params.lazy_mode = llama_cpp.LLAMA_LOAD_MODE_NONE, llama_cpp.LLAMA_LAZY_MODE_OFF
        self.is_mapped = files.mapped and params.load_mode in _MAPPING_MODES
        if not report:
            params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
        overrides = (llama_cpp.llama_model_kv_override * 2)()  # an empty key ends the list
        overrides[0].tag, overrides[0].key = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL, STRIP_ACCENTS_KEY.encode()
        params.kv_overrides = overrides
        params.progress_callback = llama_cpp.llama_progress_callback(on_progress)
        with captured_errors() as errors:
            handle = llama_cpp.llama_model_load_from_file(os.fsencode(files.first), params)
        if stopped:
            raise stopped[0]
        if not handle:
            raise ModelError(f"cannot load {files.first}: {first_cause(errors)}")
        self.handle = handle
        self._params = params  # llama.cpp keeps pointers into them
        self.context_length = int(llama_cpp.llama_model_n_ctx_train(handle))  # which a context may change

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)

    @property
    def description(self) -> str:
        """llama.cpp's own names a size by the number of layers, and calls 135M "256M"."""
        weights = llama_cpp.llama_model_n_params(self.handle)
        size = f"{weights / 1e9:.1f}B" if weights >= 1e9 else f"{weights / 1e6:.3g}M"
        kind = llama_cpp.llama_ftype_name(llama_cpp.llama_model_ftype(self.handle)) or b""
        return f"{self.architecture} {size} {kind.decode()}"

    @property
    def chat_template(self) -> str | None:
        template = llama_cpp.llama_model_chat_template(self.handle, None)
        return template.decode(errors="replace") if template else None

    @property
    def embeds(self) -> bool:
        return self._own("pooling_type") in _POOLINGS

    def stretched_length(self, settings: Settings) -> int:
        if not settings.rope_scale or settings.rope_scaling == "none":
            return self.context_length
        return int(
            settings.rope_scale
            * (settings.yarn_orig_ctx or self.unscaled_context_length or self.context_length)
        )

    @property
    def layers(self) -> int:
        """As llama.cpp shares them out: with any MTP head's, and the output."""
        return int(
            llama_cpp.llama_model_n_layer(self.handle) + llama_cpp.llama_model_n_layer_nextn(self.handle) + 1
        )

    @property
    def vocabulary(self) -> int:
        """Its size, or 0 if it has none."""
        vocab = llama_cpp.llama_model_get_vocab(self.handle)
        return (
            int(llama_cpp.llama_vocab_n_tokens(vocab)) if vocab and llama_cpp.llama_vocab_type(vocab) else 0
        )

    @property
    def unscaled_context_length(self) -> int:
        """Some models rotate positions otherwise in a longer context than this, or else it is 0."""
        return int(self._own("rope.scaling.original_context_length") or 0)

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture")

    @property
    def size(self) -> int:
        return int(llama_cpp.llama_model_size(self.handle))

    @property
    def expert_share(self) -> float:
        return int(self._own("expert_used_count") or 1) / max(1, int(self._own("expert_count") or 1))

    def tokenizer(self) -> LlamaTokenizer:
        vocab = llama_cpp.llama_model_get_vocab(self.handle)
        if llama_cpp.llama_vocab_type(vocab) != llama_cpp.LLAMA_VOCAB_TYPE_WPM:
            return LlamaTokenizer(vocab)
        strips = self.metadata(STRIP_ACCENTS_KEY) or self.metadata("tokenizer.ggml.normalizer.lowercase")
        longest_word = int(self.metadata("killcord.tokenizer.max_word_chars") or _LONGEST_WORD)
        return WordPieceTokenizer(vocab, strips != "false", longest_word)

    @property
    def suppressed_tokens(self) -> tuple[int, ...]:
        """llama.cpp has dropped the ids that are not in the vocabulary."""
        vocab, count = llama_cpp.llama_model_get_vocab(self.handle), ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(vocab, ctypes.pointer(count))
        return tuple(sorted({tokens[index] for index in range(count.value)})) if tokens else ()

    @property
    def generates_text(self) -> bool:
        return (
            llama_cpp.llama_model_has_decoder(self.handle)
            and not llama_cpp.llama_model_has_encoder(self.handle)
            and not llama_cpp.llama_model_is_diffusion(self.handle)
            and self._own("attention.causal") != "false"
            and self._own("pooling_type") in ("", "0")
        )

    @property
    def window(self) -> int:
        return int(llama_cpp.llama_model_n_swa(self.handle))

    @property
    def can_fork(self) -> bool:
        return not self.embeds and self.architecture not in _UNFORKABLE

    @property
    def stateful(self) -> bool:
        recurrent = llama_cpp.llama_model_is_recurrent(self.handle)
        return bool(recurrent or llama_cpp.llama_model_is_hybrid(self.handle))

    @property
    def attends_to_everything(self) -> bool:
        return not self.stateful and not self.window

    @property
    def kv_values_per_token(self) -> int:
        """As if every layer attended to everything, so too high for windowed and hybrid models."""
        heads = llama_cpp.llama_model_n_head(self.handle)
        if llama_cpp.llama_model_is_recurrent(self.handle) or not heads:
            return 0
        usual = llama_cpp.llama_model_n_embd(self.handle) // heads
        width = sum(int(self._own(f"attention.{part}_length") or usual) for part in ("key", "value"))
        kv_heads = max(1, llama_cpp.llama_model_n_head_kv(self.handle))
        return int(llama_cpp.llama_model_n_layer(self.handle) * kv_heads * width)

    def metadata(self, key: str) -> str:
        buffer = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def _own(self, key: str) -> str:
        return self.metadata(f"{self.architecture}.{key}")


def first_cause(errors: list[str]) -> str:
    """llama.cpp logs the cause first, behind the name of a C function, and then each caller's failure."""
    return errors[0].split(": ", 1)[-1] if errors else "llama.cpp gave no reason"
