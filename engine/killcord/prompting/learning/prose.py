"""How a template opens and closes reasoning and answers."""

import re
from dataclasses import replace

from killcord.parsing.families import THINKING
from killcord.parsing.formats import MARKER, Format, Thinking
from killcord.prompting.learning.samples import Samples, common_start, past_empty_reasoning
from killcord.prompting.rendering import CALLS, PROSE, THOUGHT, switched

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_FIRST_MARKER = re.compile(rf"(?s).*?(?:{MARKER.pattern})\s*|.*")


def with_prose(format_: Format, samples: Samples, source: str) -> Format:
    thinking = _written(samples) or _mentioned(samples, source) or _prompted(samples)
    before, _, ending = samples.turn(prose=PROSE).partition(PROSE)
    answer = past_empty_reasoning(before, thinking)
    return replace(
        format_,
        thinking=thinking,
        answer=answer if answer.strip() else "",
        ending=ending,
        is_series=bool(thinking and samples.begins_like(thinking.close)),
        efforts=_efforts(samples, thinking),
    )


def thinking_by_effort(samples: Samples, thinking: Thinking) -> list[Thinking]:
    """Some templates open reasoning with a marker for each level."""
    openings = {samples.prompt(reasoning_effort=level) or "" for level in _LEVELS}
    return [
        Thinking(opening, thinking.close.replace(thinking.open.strip()[1:], opening.strip()[1:]))
        for opening in sorted(openings)
        if MARKER.fullmatch(opening.strip()) and opening.strip() not in thinking.open + thinking.close
    ]


def _written(samples: Samples) -> Thinking | None:
    """Some templates keep reasoning only before an answer, and some only before a call."""
    answered, called = samples.turn(prose=PROSE, thought=THOUGHT), samples.turn({}, thought=THOUGHT)
    to_answer, to_call = (
        text.partition(THOUGHT)[2].partition(word)[0] if word in text.partition(THOUGHT)[2] else ""
        for text, word in ((answered, PROSE), (called, CALLS[0].name))
    )
    if not (to_answer or to_call).strip():
        return None
    opening = (answered if to_answer else called).partition(THOUGHT)[0]
    opening = opening if opening.strip() else samples.prompt() or ""
    if to_answer:
        answers = [samples.turn(prose=PROSE).partition(PROSE)[0], samples.prompt(**switched(False)) or ""]
        closings = [to_answer.removesuffix(a) for a in answers if a.strip() and to_answer.endswith(a)]
        shared = common_start(to_answer, to_call)
        closings += [shared if to_answer.removeprefix(shared).strip() else "", to_answer]
    else:
        call = samples.turn({}).partition(CALLS[0].name)[0]
        closings = [to_call.removesuffix(call) if to_call.endswith(call) else ""]
        closings += _FIRST_MARKER.findall(to_call)[:1]
    return Thinking(opening, next(filter(str.strip, closings))) if opening.strip() else None


def _prompted(samples: Samples) -> Thinking | None:
    """From a switch that leaves reasoning open when it is on, and closes it when it is off."""
    on, off = samples.prompt() or "", samples.prompt(**switched(False)) or ""
    closing = off.removeprefix(on)
    is_pair = MARKER.fullmatch(on.strip()) and MARKER.fullmatch(closing.strip())
    return Thinking(on, closing) if is_pair else None


def _mentioned(samples: Samples, source: str) -> Thinking | None:
    known = next((known for known in THINKING if known.close.strip() in source), None)
    is_tight = known and samples.begins_with(known.open.strip())
    return Thinking(known.open.strip(), known.close.strip()) if known and is_tight else known


def _efforts(samples: Samples, thinking: Thinking | None) -> dict[str, str]:
    """A level that the template refuses becomes the nearest that it takes."""
    taken = [at for at, level in enumerate(_LEVELS) if samples.prompt(reasoning_effort=level) is not None]
    efforts = {
        level: _LEVELS[min(reversed(taken), key=lambda other: abs(other - at))]
        for at, level in enumerate(_LEVELS)
        if taken and at not in taken
    }
    if thinking and thinking.close.strip() in (samples.prompt() or ""):
        efforts["on"] = "high"  # Its only switch is the level.
    return efforts
