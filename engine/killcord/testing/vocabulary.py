"""The scripted model's tokenizer: a token for each byte, ChatML's markers, and pieces made on demand."""

from collections.abc import Collection, Iterable, Sequence

from killcord.backend.protocol import After, Marker

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Hermes' calls and <think>. As in the templates of such models, only reasoning since the last question stays.
TOOL_TEMPLATE = (
    "{% set leading = messages[0].role == 'system' %}"
    "{% if leading or tools %}<|im_start|>system\n{{ messages[0].content if leading }}"
    "{% for tool in tools or [] %}{{ '\n' }}Tool: {{ tool.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% set last = namespace(question=-1) %}"
    "{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' %}"
    "{{ raise_exception('only the first message can be a system message') if not loop.first }}"
    "{% elif m.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response><|im_end|>\n"
    "{% else %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index0 > last.question %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


class ScriptedTokenizer:
    size = 1024
    stretch: int | None = None
    bos_text = "<s>"
    eos_text = "<|im_end|>"

    def __init__(self, adds_bos: bool) -> None:
        self.markers: Sequence[Marker] = [
            Marker(text, 256 + index)
            for index, text in enumerate((self.bos_text, "<|im_start|>", self.eos_text))
        ]
        self.end_token = self.markers[-1].token
        self.end_tokens: Collection[int] = {self.end_token}
        self.added_bos: int | None = self.markers[0].token if adds_bos else None
        self._pieces = [bytes([byte]) for byte in range(256)] + [b""] * len(self.markers)
        self._tokens = {piece: token for token, piece in enumerate(self._pieces)}

    def encode(self, text: str, after: After) -> list[int]:
        return list(text.encode())

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if token < len(self._pieces) else b""

    def wrapping(self) -> tuple[list[int], list[int]]:
        return [] if self.added_bos is None else [self.added_bos], []

    def token_for(self, piece: bytes) -> int:
        if piece not in self._tokens:
            if len(self._pieces) == self.size:
                raise ValueError("the script has more different pieces than the vocabulary has room for")
            self._tokens[piece] = len(self._pieces)
            self._pieces.append(piece)
        return self._tokens[piece]

    def decode(self, tokens: Iterable[int]) -> str:
        """With the markers spelled out."""
        markers = {marker.token: marker.text.encode() for marker in self.markers}
        return b"".join(markers.get(token) or self.piece(token) for token in tokens).decode(errors="replace")
