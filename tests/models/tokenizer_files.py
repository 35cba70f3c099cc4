"""Small tokenizer.json files in the styles of real models, with merges learnt from a few lines."""

from collections import Counter
from itertools import pairwise

from gguf.vocab import bytes_to_unicode

CORPUS = """The cat sat on the mat. It's the other cat's mat, isn't it? THEY'RE there, they're not.
def add(a, b):
    return a + b  # 12345 + 678 = 13023, 12345 again
        if a:\r\n\r\n            return 100000.25!!!\n\n
naïve café, naïve café 你好 你好 🦙 the    end"""

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def byte_level(use_regex=True):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def split_at(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(use_regex=False)]}


def metaspace(scheme):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


def wrap_in(before, after, ids):
    def pieces(texts):
        return [{"SpecialToken": {"id": text, "type_id": 0}} for text in texts]

    single = [*pieces(before), {"Sequence": {"id": "A", "type_id": 0}}, *pieces(after)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {it: {"id": it, "ids": [ids[it]], "tokens": [it]} for it in before + after},
    }


def added_token(token_id, content, special=True):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token_id, "content": content, "special": special, **flags}


def learn_merges(lines, count):
    """Learnt without splitting into words, so that a wrong pre-tokenizer gives different tokens."""
    lines, merges = [list(line) for line in lines], []
    for _ in range(count):
        short_pairs = (pair for line in lines for pair in pairwise(line) if len("".join(pair)) <= 6)
        [(best, _)] = Counter(short_pairs).most_common(1)
        merges.append(list(best))
        for line in lines:
            for at in reversed(range(len(line) - 1)):
                if tuple(line[at : at + 2]) == best:
                    line[at : at + 2] = ["".join(best)]
    return merges


def _file(alphabet, merges, model, **stages):
    texts = dict.fromkeys(["<unk>", "<s>", "</s>", *alphabet, *("".join(pair) for pair in merges)])
    vocab = {text: token_id for token_id, text in enumerate(texts)}
    added = [added_token(vocab[text], text) for text in ("<unk>", "<s>", "</s>")]
    added += [added_token(len(vocab), "<|turn|>"), added_token(len(vocab) + 1, "<think>", special=False)]
    return {
        "version": "1.0",
        "added_tokens": added,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, **model},
        **dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"]),
        **stages,
    }


def byte_level_file(pre_tokenizer, ignore_merges=False):
    symbols = bytes_to_unicode()
    merges = learn_merges(["".join(symbols[byte] for byte in CORPUS.encode())], 110)
    # No merge leads to "zebra": only ignore_merges finds it.
    alphabet = [*symbols.values(), "zebra"]
    model = {"ignore_merges": ignore_merges}
    return _file(alphabet, merges, model, pre_tokenizer=pre_tokenizer, decoder=byte_level())


def sentencepiece_file(**stages):
    """As converted from a SentencePiece model: every way to cut a token in two is a merge."""
    lines = CORPUS.replace(" ", "▁").replace("🦙", "").splitlines()
    letters = sorted(set("".join(lines)))
    pieces = dict.fromkeys("".join(pair) for pair in learn_merges(lines, 70))
    known = {*letters, *pieces}
    cuts = ([piece[:cut], piece[cut:]] for piece in pieces for cut in range(1, len(piece)))
    merges = [pair for pair in cuts if known.issuperset(pair)]
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    model = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    file = _file(alphabet, merges, model, decoder={"type": "Sequence", "decoders": steps}, **stages)
    file["post_processor"] = wrap_in(["<s>"], [], file["model"]["vocab"])
    return file


STYLES = {
    "gpt-2": lambda: byte_level_file(byte_level()),
    "smollm": lambda: byte_level_file(
        {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, byte_level()]}
    ),
    "llama-3": lambda: byte_level_file(split_at(LLAMA3_PATTERN), ignore_merges=True),
    "llama-3 with all merges": lambda: byte_level_file(split_at(LLAMA3_PATTERN)),
    "llama-3 with single digits": lambda: byte_level_file(split_at(LLAMA3_PATTERN.replace("{1,3}", ""))),
    "llama-2": lambda: sentencepiece_file(
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]}
    ),
    "spaces marked": lambda: sentencepiece_file(normalizer=MARK_SPACES),
    "metaspace first": lambda: sentencepiece_file(pre_tokenizer=metaspace("first")),
    "metaspace never": lambda: sentencepiece_file(pre_tokenizer=metaspace("never")),
}
