"""Everything between a request and its events, with text in place of a model."""

import json
import pickle
import re
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from chat.families import source_of
from killcord import CacheReport, ChatRequest, Choice, Message, Sampling, Tool, ToolCall
from killcord.backend.protocol import Marker, Rows
from killcord.decoding.assembly import Assembler
from killcord.decoding.decoder import Decoder
from killcord.decoding.guide import Guide
from killcord.decoding.sampler import Sample, Sampler
from killcord.grammar.matchers import Alphabet, Matchers
from killcord.grammar.protocol import Compile
from killcord.grammar.vocabulary import Vocabulary
from killcord.parsing.parser import Parser
from killcord.prompting.markers import unescape
from killcord.prompting.prompts import Prompter
from killcord.testing.vocabulary import ScriptedTokenizer
from killcord.values.events import merged
from killcord.values.sequence import Sequence
from support.prompting import NOW, grammar_of, prepared

_CONTROL = r"<[|｜][^<>\s'\"=]+>|<\w+_of_\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]"
# The tokens with which the models end a turn.
_ENDS = ["<|eot_id|>", "<|eom_id|>", "<|call|>", "<|return|>", "<|observation|>", "<|tool_response>"]
_ENDS += ["<turn|>", "<end_of_turn>", "<｜end▁of▁sentence｜>", "<seed:eos>", "<|END_OF_TURN_TOKEN|>"]
_ENDS += ["<|ifm|im_end|>", "<|end_of_msg|>", "<end_of_sentence>", "[e~[", "<SPECIAL_12>", "<sep>", "<|eot|>"]
_ENDS += ["<|end_of_text|>", "<|role_end|>", "</assistant>", "<|content_model_end_sampling|>", "<|calls|>"]
TURN_ENDS = re.compile("|".join(map(re.escape, [*_ENDS, "<|im_end|>", "<|end|>\n", "<｜hy_eos"])))

QUESTION = Message("user", "What is the weather?")
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "code": {"type": "string", "maxLength": 8},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
        "place": {"$ref": "#/$defs/place"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "unit": {"enum": ["celsius", "kelvin"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "place": {"type": "object", "properties": {"lat": {"type": "number"}}, "additionalProperties": False}
    },
}
ARGUMENTS = {
    "city": 'São "Paulo" 🌧 \\d <b>\n  {x}',
    "code": "007",
    "days": 3,
    "exact": True,
    "note": None,
    "place": {"lat": -1.5},
    "tags": ["a", "b, c"],
    "unit": "kelvin",
}
TOOLS = (Tool("get_weather", "Looks outside.", SCHEMA), Tool("get", "Tells the time."))
STRICT = tuple(Tool(tool.name, tool.description, tool.parameters, strict=True) for tool in TOOLS)


def call(name="get_weather", arguments=ARGUMENTS, id_="toolu_01"):
    return ToolCall(id_, name, json.dumps(arguments, ensure_ascii=False))


def calls_of(choice):
    return [(made.name, json.loads(made.arguments)) for made in choice.tool_calls]


def results(calls):
    return [Message("tool", f"result of {made.id}", tool_call_id=made.id) for made in calls]


def parsed(expected, pieces, cut=False):
    parser = Parser(expected, 0, "u")
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.end(cut=cut)
    return list(merged(event for event, _ in events))


class _Bytes:
    eos_token_id, bos_token_id, special_token_ids = 256, None, (256,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, data):
        return list(data + b"")


@cache
def _byte_tokenizer():
    return LLTokenizer(TokenizerWrapper(_Bytes()))


@lru_cache(maxsize=4)
def _compiled(grammar):
    made = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    assert not made.is_error(), made.get_error()
    return made


def matcher(grammar):
    return _compiled(grammar).deep_copy()


def accepts(grammar, text):
    walk, tokens = matcher(grammar), list(text.encode())
    return walk.try_consume_tokens(tokens) == len(tokens) and walk.is_accepting()


def sampled(grammar, random, limit=1500):
    """Random text that the grammar accepts, or None if it gets too long."""
    walk, data = matcher(grammar), bytearray()
    while len(data) < limit:
        allowed = [token for token, bias in enumerate(walk.compute_logit_bias()[:257]) if bias]
        assert allowed and not walk.is_error(), (data, walk.get_error())
        if _Bytes.eos_token_id in allowed and (len(allowed) == 1 or random.random() < 0.7):
            return data.decode()
        # Left to chance, free text would never get to its closing marker.
        closing = [end for end in _CLOSINGS if len(allowed) > 100 and walk.validate_tokens(end) == len(end)]
        tokens = (
            random.choice(closing) if closing and random.random() < 0.8 else [random.choice(allowed[:256])]
        )
        if tokens != [_Bytes.eos_token_id]:
            walk.consume_tokens(tokens)
            data += bytes(tokens)
    return None


_CLOSINGS = [list(end) for end in (b'"', b"\n</parameter>", b"</arg_value>", b'<|"|>', b"'")]
_CLOSINGS += [list(f"<|x|></{key}>".encode()) for key in ("city", "note", "item")]


def _admitted(ready):
    sequence = Sequence(ready.prompt, 2000)
    sequence.admit(0, 0, CacheReport("cold", 0, None))
    return sequence


class Generated(NamedTuple):
    choice: Choice
    was_pushed: bool
    questions: int  # to the grammar


class Rig:
    def __init__(self, source):
        ends = [end for end in _ENDS if end in source]
        self.markers = sorted({*re.findall(_CONTROL, source), *ends} - {"<|im_start|>", "<|im_end|>"})
        self.tokenizer = ScriptedTokenizer(adds_bos=False)
        extra = [Marker(text, 900 + index) for index, text in enumerate(self.markers)]
        self.tokenizer.markers = [*self.tokenizer.markers, *extra]
        self.tokenizer.end_tokens = {self.tokenizer.end_token, *(m.token for m in extra if m.text in ends)}
        self.prompter = Prompter(self.tokenizer, source)
        self.format = self.prompter.learnt.format

    def prepare(self, messages=(QUESTION,), **options):
        return prepared(self.prompter, ChatRequest(messages, **options))

    def grammar(self, messages=(QUESTION,), **options):
        return grammar_of(self.prompter, ChatRequest(messages, **options))

    def text(self, messages=(QUESTION,), **options):
        return unescape(self.prompter.render(ChatRequest(messages, **options), NOW))

    def written(self, turn, **options):
        """What a model would have to generate for the template to write this turn as it does."""
        prompt = self.text(tools=TOOLS, **options)
        whole = self.text([QUESTION, turn, *results(turn.tool_calls)], tools=TOOLS, **options)
        assert whole.startswith(prompt)
        return TURN_ENDS.split(whole[len(prompt) :])[0]

    def tokens(self, text):
        """Markers as their tokens, and a token for each other byte."""
        return self.prompter.encoding.encode(text, lambda _: None, add_bos=False).ids.tolist()

    def read(self, reply, messages=(QUESTION,), *, last="end_of_turn", unique="u", **options):
        """`reply` is text, to be fed a byte at a time, or tokens."""
        request = ChatRequest(messages, max_tokens=10**9, **options)
        ready = prepared(self.prompter, request)
        assembler = Assembler(request, ready, unique, 0, self.tokenizer, _admitted(ready))
        tokens = list(reply.encode() if isinstance(reply, str) else reply)
        tokens += [self.tokenizer.end_token] if last == "end_of_turn" else []
        logprob = None if request.logprobs is None else -1.0
        for count, token in enumerate(tokens, 1):
            if not assembler.cause:
                assembler.feed(Sample(token, logprob, ()), last if count == len(tokens) else None)
        events = assembler.take_events()
        assert all(getattr(e, "text", True) or getattr(e, "logprobs", ()) for e in events)
        return Choice(tuple(merged(events)))

    def decoded(self, wishes, **options):
        """What each step gives, for a model that wants these tokens. It takes no grammar."""
        request = ChatRequest([QUESTION], **options)
        ready = prepared(self.prompter, request)
        sequence = _admitted(ready)
        assembler = Assembler(request, ready, "u", 0, self.tokenizer, sequence)
        sampler = Sampler(request, Sampling(temperature=0), 0, ())
        decoder = Decoder(sequence, sampler, None, assembler, ready.reasoning_limit, (), "max_tokens")
        for token in wishes:
            logits = np.float32([np.arange(self.tokenizer.size) == token])
            try:
                next(decoder.decode(Rows(logits)))
            except StopIteration as end:
                sequence.sample(end.value.tokens)
                yield end.value.tokens

    @cached_property
    def _vocabulary(self):
        vocabulary = Vocabulary(self.tokenizer, self.prompter.reply_markers, ())
        return vocabulary, Alphabet(vocabulary.pieces)

    def generate(self, wish, **options):
        """With the grammar, for a model that writes this text. Once pushed off it, it closes what it can."""
        request = ChatRequest([QUESTION], **options)
        ready, (vocabulary, alphabet) = prepared(self.prompter, request), self._vocabulary
        sequence = _admitted(ready)
        assembler = Assembler(request, ready, "u", 0, self.tokenizer, sequence)
        sampler, end = Sampler(request, Sampling(temperature=0), 0, ()), self.tokenizer.end_token
        guide = Guide(0, sampler, vocabulary, assembler, ready, skips=False)
        decoder = Decoder(sequence, sampler, guide, assembler, ready.reasoning_limit, {end}, "max_tokens")
        matchers, questions, events = Matchers(alphabet), 0, []
        if ready.constraint:
            matchers.answer(Compile(pickle.dumps(ready.constraint), 0))
        wishes = [*self.tokens(wish), end]
        otherwise = np.full((1, self.tokenizer.size), -50, np.float32)
        otherwise[0, [end, *b'"}]1', *b" \t\r\n"]] = -10, -11, -12, -13, -14, -60, -60, -60, -60
        while not assembler.cause:
            logits, done = otherwise.copy(), len(assembler.tokens)
            if assembler.tokens == wishes[:done]:
                logits[0, wishes[done]] = 0
            decoding, answer = decoder.decode(Rows(logits)), None
            try:
                while True:
                    answer, questions = matchers.answer(decoding.send(answer)), questions + 1
            except StopIteration as stop:
                sequence.sample(stop.value.tokens)
                events += stop.value.events
        return Generated(Choice(tuple(merged(events))), assembler.tokens != wishes, questions)


@cache
def rig_of(name):
    return Rig(source_of(name))
