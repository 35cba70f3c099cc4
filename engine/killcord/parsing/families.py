"""What cannot be learnt from a template."""

from dataclasses import replace

from killcord.parsing.formats import EXTRAS, NAME, TEXT, WORD, Format, Literals, Spelling, Thinking

_NAMED = f'{{"name": "{NAME}", "arguments": '
_HERMES = Spelling(f"<tool_call>\n{_NAMED}", ("}\n</tool_call>",), between="\n")
_LIST = Spelling(_NAMED, ("}",), between=", ", after="]")

# For templates that know nothing of tools. Most models have met one of these in their training.
GENERIC = Format(
    "generic", (replace(_LIST, before="<tool_call>[", after="]</tool_call>"), _HERMES), aside=f"{TEXT}\n"
)

# Its template writes one of the many headers that its models do.
HARMONY_SIGN = "<|channel|>analysis<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = Format(
    "Harmony",
    tuple(
        Spelling(f"{address}{kind}<|message|>", between=None)
        for address in (
            f"<|channel|>commentary to=functions.{NAME}",
            f" to=functions.{NAME}<|channel|>commentary",
            f"<|channel|>analysis to=functions.{NAME}",
        )
        for kind in (" <|constrain|>json", " <|constrain|> json", " json", "")
    ),
    strays=tuple(
        Spelling(f"{channel} to={space}{NAME}{EXTRAS}<|message|>", between=None)
        for channel in (f"<|channel|>{WORD}{EXTRAS}", "")
        for space in ("functions.", "")
    ),
    recipient="to=",
    thinking=Thinking(HARMONY_SIGN, NEXT_MESSAGE),
    answer="<|channel|>final<|message|>",
    other_answers=(f"<|channel|>{WORD}{EXTRAS}<|message|>", "<|start|>assistant"),
    aside=f"<|channel|>commentary<|message|>{TEXT}{NEXT_MESSAGE}",
    is_series=True,
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)

# Their templates list tools but write no calls. Each is known by these words in its template.
UNWRITTEN = {
    "List of tools: ": Format(
        "LFM2",
        (Spelling(NAME, before="<|tool_call_start|>[", between=", ", after="]<|tool_call_end|>"),),
        Literals(brackets="()", assign="=", bare_keys=True, python=True),
    ),
    "<|tool_call|> followed by a JSON list": Format("Granite 3", (replace(_LIST, before="<|tool_call|>["),)),
    "<tool_call>": Format("Hermes", (_HERMES,), aside=GENERIC.aside),
}

# For templates that never write reasoning back, but mention the closing marker.
THINKING = (Thinking(), Thinking("[THINK]", "[/THINK]"), Thinking("<|inner_prefix|>", "<|inner_suffix|>"))
