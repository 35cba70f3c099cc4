"""The scripted model's tokenizer: a token for each byte, ChatML's markers, and pieces made on demand."""

from collections.abc import Collection, Iterable, Sequence

from killcord.backend.protocol import After, Marker

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ScriptedTokenizer:
    size = 1024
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
