"""Inside a grammar's process: the compiled grammar, and where each choice of a request stands in it."""

import pickle
import time
from collections.abc import Sequence

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from killcord.grammar.constraints import write_grammar
from killcord.grammar.lark import LIMITS, Unenforceable, complaint
from killcord.grammar.protocol import Begin, Compile, Force, Pieces, Question, Refused, Take, Taken

# llguidance would spell out all the text that a grammar forces, however long, before it gives any of it.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_MOST_CERTAIN_BYTES = 256
_LOOKING_SECONDS = 0.05
_COMMON_BYTES = b'et 01",'


class Alphabet:
    """The model's tokens as llguidance wants them, and after them one for each byte, to look ahead with."""

    bos_token_id = None

    def __init__(self, pieces: Pieces) -> None:
        self.first_byte = len(pieces.texts) + -len(pieces.texts) % 8
        self.tokens = [*pieces.texts, *[b""] * (self.first_byte - len(pieces.texts))]
        self.tokens += (bytes([byte]) for byte in range(255))  # 255 is no part of UTF-8
        silent = {token for token, piece in enumerate(self.tokens) if not piece}
        self.special_token_ids = sorted(silent.union(pieces.end_tokens))
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token
        self.eos_token_id = min(pieces.end_tokens)
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=list(pieces.end_tokens))

    def __call__(self, data: bytes) -> list[int]:
        return [self.first_byte + byte for byte in data]


class Matchers:
    def __init__(self, alphabet: Alphabet) -> None:
        self._alphabet = alphabet
        self._choices: dict[int, LLMatcher] = {}
        self._start: LLMatcher | None = None

    def answer(self, question: Question) -> Taken | Refused | bool | None:
        answer: Taken | Refused | bool | None = None
        match question:
            case Compile(constraint, relaxation):
                grammar = _NO_FORCING + write_grammar(pickle.loads(constraint), relaxation)
                matcher = self._start = LLMatcher(
                    self._alphabet.compiled, grammar, log_level=0, limits=LIMITS
                )
                matcher.compute_bitmask()  # Some grammars compile, and fail only here.
            case Begin(choice, text):
                matcher = self._begun(choice)
                answer = b"\xff" not in text and matcher.try_consume_tokens(self._alphabet(text)) == len(text)
            case Take(choice, token, is_first, looks_ahead):
                matcher = self._begun(choice) if is_first else self._choices[choice]
                answer = self._take(matcher, token, looks_ahead)
            case Force(choice, tokens, if_certain):
                matcher = self._choices[choice]
                answer = self._force(matcher, tokens, if_certain)
        if matcher.is_error():
            raise Unenforceable(complaint(matcher.get_error().splitlines()[0]))
        return answer

    def _begun(self, choice: int) -> LLMatcher:
        if self._start is None:
            raise Unenforceable("it has not compiled")
        self._choices[choice] = self._start.deep_copy()
        return self._choices[choice]

    def _take(self, matcher: LLMatcher, token: int, looks_ahead: bool) -> Taken | Refused:
        # Most tokens fit the grammar unasked, and checking one costs far less than a mask of all.
        if not matcher.validate_tokens([token]):
            return Refused(matcher.compute_bitmask(), self._look_ahead(matcher) if looks_ahead else b"")
        matcher.consume_token(token)
        complete = matcher.is_stopped()
        return Taken(1, complete, self._look_ahead(matcher) if looks_ahead and not complete else b"")

    def _look_ahead(self, matcher: LLMatcher) -> bytes:
        certain, deadline = bytearray(), time.thread_time() + _LOOKING_SECONDS
        while len(certain) < _MOST_CERTAIN_BYTES and time.thread_time() < deadline:
            if (byte := self._only_byte(matcher)) is None:
                break
            matcher.consume_token(self._alphabet.first_byte + byte)
            certain.append(byte)
        matcher.rollback(len(certain))
        return bytes(certain)

    def _only_byte(self, matcher: LLMatcher) -> int | None:
        first = self._alphabet.first_byte
        if sum(matcher.validate_tokens([first + byte]) for byte in _COMMON_BYTES) > 1:
            return None
        if matcher.is_accepting() or matcher.is_stopped():
            return None
        allowed = int.from_bytes(matcher.compute_bitmask()[first // 8 :], "little")
        return allowed.bit_length() - 1 if allowed.bit_count() == 1 else None

    def _force(self, matcher: LLMatcher, tokens: Sequence[int], if_certain: bool) -> Taken:
        pieces, count = self._alphabet.tokens, 0
        left = sum(len(pieces[token]) for token in tokens)
        for token in tokens:
            if not matcher.validate_tokens([token]) or (if_certain and self._allows_longer(matcher, left)):
                break
            matcher.consume_token(token)
            count, left = count + 1, left - len(pieces[token])
        return Taken(count, matcher.is_stopped())

    def _allows_longer(self, matcher: LLMatcher, length: int) -> bool:
        """Few tokens are looked at: those that are no longer all begin the same certain text."""
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        while allowed:
            token = allowed.bit_length() - 1
            if len(self._alphabet.tokens[token]) > length:
                return True
            allowed ^= 1 << token
        return False
