"""How a GGUF says that it should be sampled, in the terms of a request."""

import logging
import math
import re
from collections.abc import Callable
from typing import NamedTuple

logger = logging.getLogger("killcord.models")


class _Option(NamedTuple):
    key: str
    sampler: str  # a pattern for its names in llama.cpp's list of the samplers to use
    off: float
    low: float
    high: float
    whole: bool = False
    # llama.cpp takes whatever lies beyond these for the bound itself.
    floor: float = -math.inf
    ceiling: float = math.inf


_OPTIONS = {
    "temperature": _Option("temp", "temp", 1, 0, 100, floor=0),
    "top_k": _Option("top_k", "top[_-]?k", 0, 0, math.inf, whole=True, floor=0),
    "top_p": _Option("top_p", "top[_-]?p|nucleus", 1, 0, 1, ceiling=1),
    "min_p": _Option("min_p", "min[_-]?p", 0, 0, 1, floor=0),
    "repeat_penalty": _Option("penalty_repeat", "penalties", 1, 0.01, 100),
    "repeat_window": _Option("penalty_last_n", "penalties", 0, -1, math.inf, whole=True),
}
_LACKING = {"mirostat": "Mirostat", "xtc_probability": "XTC"}


def recommended_sampling(name: str, metadata: Callable[[str], str]) -> dict[str, float]:
    """`metadata` gives the value of a key as text, and nothing for a key that is absent."""

    def stated(key: str) -> str:
        return metadata(f"general.sampling.{key}")

    sampling, samplers = dict[str, float](), stated("sequence").lower()
    for option_name, option in _OPTIONS.items():
        if samplers and not re.search(option.sampler, samplers):
            sampling[option_name] = option.off
        elif text := stated(option.key):
            value = min(max(_number(text), option.floor), option.ceiling)
            if option.low <= value <= option.high and (value % 1 == 0 or not option.whole):
                sampling[option_name] = int(value) if option.whole else value
            else:
                logger.warning(
                    "%s has a senseless general.sampling.%s (%s), which is ignored.", name, option.key, text
                )
    if lacking := [sampler for key, sampler in _LACKING.items() if _number(stated(key)) > 0]:
        logger.warning("%s recommends %s sampling, which Killcord lacks.", name, " and ".join(lacking))
    return sampling


def _number(text: str) -> float:
    """NaN, which is in no range, for all but a finite number."""
    return float(text) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) else math.nan
