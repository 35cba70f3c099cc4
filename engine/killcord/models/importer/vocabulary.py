"""The vocabulary of a model that generates: its BPE, the tokens that begin and end a text, its templates."""

from pathlib import PurePosixPath

import msgspec
from gguf import GGUFWriter

from killcord.models.importer.bpe import Bpe
from killcord.models.importer.checkpoint import NAMED_TEMPLATES_FOLDER, HfCheckpoint
from killcord.models.importer.tokenizer_file import AddedToken, Step, TokenId, TokenTable, read_tokenizer

_Named = str | AddedToken | None


class _SpecialTokensConfig(msgspec.Struct):
    bos_token: _Named = None
    eos_token: _Named = None
    unk_token: _Named = None
    pad_token: _Named = None


class _GenerationConfig(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: TokenId | list[TokenId] | None = None

    def end_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class BpeVocabulary:
    def __init__(self, checkpoint: HfCheckpoint, size: int) -> None:
        self._checkpoint = checkpoint
        self._size = size
        file = read_tokenizer(checkpoint)
        self._bpe = Bpe(checkpoint, file, file.added_tokens)
        self._table = TokenTable(checkpoint, self._bpe.vocab, file.added_tokens, size)
        self._roles = self._named_roles()
        self._find_begin_and_end(file.post_processor)
        self._templates = _read_chat_templates(checkpoint)

    def _named_roles(self) -> dict[str, int]:
        config = self._checkpoint.read_json("tokenizer_config.json", _SpecialTokensConfig)
        older = self._checkpoint.read_json("special_tokens_map.json", _SpecialTokensConfig)
        named = {
            "bos": config.bos_token or older.bos_token,
            "eos": config.eos_token or older.eos_token,
            "unk": config.unk_token or older.unk_token or self._bpe.unknown_token,
            "pad": config.pad_token or older.pad_token,
        }
        roles = {}
        for role, token in named.items():
            text = token.content if isinstance(token, AddedToken) else token
            if text in self._table.ids:
                roles[role] = self._table.ids[text]
            elif text and role in ("bos", "eos"):
                raise self._checkpoint.refusal(f"its {role}_token {text!r} is not in its vocabulary")
        return roles

    def _find_begin_and_end(self, post_processor: Step | None) -> None:
        checkpoint = self._checkpoint
        model = checkpoint.read_json("config.json", _GenerationConfig)
        generation = checkpoint.read_json("generation_config.json", _GenerationConfig)
        # The tokenizer's own comes first: it is the eos_token of chat templates.
        named_end = [self._roles["eos"]] if "eos" in self._roles else []
        self._ends = list(dict.fromkeys(named_end + (generation.end_ids() or model.end_ids())))
        if not 1 <= len(self._ends) <= 3 or max(self._ends) >= self._size:
            raise checkpoint.refusal(
                f"it needs one to three end tokens of its vocabulary, and has {self._ends}"
            )

        before, after = self._table.wrapping(post_processor)
        # A BOS is always written, or llama.cpp takes an ordinary token for it.
        candidates = [self._roles.get("bos"), *before, model.bos_token_id, self._ends[0]]
        self._begin = next(it for it in candidates if it is not None and 0 <= it < self._size)
        if before not in ([], [self._begin]) or after not in ([], self._ends[:1]):
            raise checkpoint.refusal("its tokenizer wraps a text in tokens other than its BOS and EOS")
        self._adds_begin, self._adds_end = bool(before), bool(after)

    def describe(self, writer: GGUFWriter) -> None:
        tokens, kinds = self._table.rows(self._roles.values(), self._bpe.byte_tokens)
        self._bpe.describe(writer, tokens)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        writer.add_bos_token_id(self._begin)
        # llama.cpp stops at all three alike.
        end_keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add_end, token_id in zip(end_keys, self._ends, strict=False):
            add_end(token_id)
        for role, add_role in (("unk", writer.add_unk_token_id), ("pad", writer.add_pad_token_id)):
            if role in self._roles:
                add_role(self._roles[role])
        writer.add_add_bos_token(self._adds_begin)
        writer.add_add_eos_token(self._adds_end)
        writer.add_chat_template([{"name": name, "template": text} for name, text in self._templates.items()])


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TemplateConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def _read_chat_templates(checkpoint: HfCheckpoint) -> dict[str, str]:
    """By name, "default" being the usual one. Of the places that transformers has used, later ones win."""
    templates = {}
    for file in ("chat_template.json", "tokenizer_config.json"):
        match checkpoint.read_json(file, _TemplateConfig).chat_template:
            case str(template):
                templates["default"] = template
            case list(named):
                templates |= {it.name: it.template for it in named}
    for file in checkpoint.settings_files:
        if file == "chat_template.jinja":
            templates["default"] = checkpoint.read_text(file)
        elif file.startswith(NAMED_TEMPLATES_FOLDER):
            templates[PurePosixPath(file).stem] = checkpoint.read_text(file)
    return templates
