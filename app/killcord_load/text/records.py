"""Short notes about orders, parts and incidents, and the JSON forms to be filled from them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from random import Random
from string import ascii_uppercase

from killcord_load.text import words

_FORM_FIELDS = 7
_FIRST_DAY = date(2021, 1, 1)
_DAYS = 2000

_Draw = Callable[[Random], str]


@dataclass(frozen=True, slots=True)
class _Fact:
    """`kind` is what the form says of its value. Each of the `wordings`, between bars, has a place for it."""

    kind: str
    draw: _Draw
    wordings: str


@dataclass(frozen=True, slots=True)
class Note:
    text: str
    identifier: str


@dataclass(frozen=True, slots=True)
class ExtractionForm:
    """The first key is for a note's identifier. A note also states facts that no key asks for."""

    subject: str
    keys: Sequence[str]
    facts: Mapping[str, _Fact]

    @property
    def instructions(self) -> str:
        form = ", ".join(f"{json.dumps(key)}: <{self.facts[key].kind}>" for key in self.keys)
        return (
            f"You extract data from notes about {self.subject}. Reply with one JSON object in this form, "
            f"and nothing else:\n{{{form}}}"
        )

    def draw_note(self, rng: Random) -> Note:
        values = {key: fact.draw(rng) for key, fact in self.facts.items()}
        sentences = [
            rng.choice(self.facts[key].wordings.split(" | ")).format(it) for key, it in values.items()
        ]
        rng.shuffle(sentences)
        return Note(" ".join(sentences), values[self.keys[0]])


def draw_form(rng: Random) -> ExtractionForm:
    subject, facts = rng.choice((("orders", _order), ("spare parts", _part), ("incidents", _incident)))
    identifier, *others = known = facts()
    return ExtractionForm(subject, [identifier, *rng.sample(others, _FORM_FIELDS - 1)], known)


def _order() -> dict[str, _Fact]:
    return {
        "order_id": _Fact("string", _code, "Order {} came in. | This is about order {}. | Order no. {}."),
        "item": _Fact("string", _article, "The item is the {}. | They chose the {}. | Wanted: {}."),
        "quantity": _Fact(
            "integer", _count(2, 400), "{} units are needed. | Qty {}. | Please send {} of them."
        ),
        "unit_price": _Fact(
            "number", _decimal, "Each costs ${}. | We quoted ${} apiece. | Price per unit: ${}."
        ),
        "city": _Fact("string", _among(*words.TOWNS), "Ship to {}. | It goes to {}. | The address is in {}."),
        "due_date": _Fact("YYYY-MM-DD", _day, "It is due on {}. | Deliver by {}. | {} is the deadline."),
        "shipping": _Fact(
            "string",
            _among("air", "rail", "sea", "road", "courier", "post"),
            "Send it by {}. | Shipping is by {}. | It should travel by {}.",
        ),
        "payment": _Fact(
            "string",
            _among("card", "bank transfer", "cheque", "direct debit", "voucher"),
            "Paid by {}. | They will pay by {}. | Payment: {}.",
        ),
    }


def _part() -> dict[str, _Fact]:
    return {
        "part_number": _Fact("string", _code, "Part {} was counted. | The part number is {}. | Re part {}."),
        "fits": _Fact("string", _article, "It fits the {}. | Made for the {}. | The {} takes it."),
        "material": _Fact(
            "string",
            _among("brass", "stainless steel", "nylon", "cast iron", "oak", "rubber", "copper", "glass"),
            "It is made of {}. | Material: {}. | The body is {}.",
        ),
        "weight_kg": _Fact("number", _decimal, "It weighs {} kg. | Weight {} kg. | The scale shows {} kg."),
        "length_mm": _Fact(
            "integer", _count(8, 2500), "It is {} mm long. | Length: {} mm. | {} mm end to end."
        ),
        "in_stock": _Fact(
            "integer", _count(2, 900), "We have {} left. | {} are in stock. | Stock stands at {}."
        ),
        "warehouse": _Fact(
            "string", _among(*words.TOWNS), "Stored in {}. | The {} warehouse has it. | Kept at {}."
        ),
        "inspected": _Fact(
            "YYYY-MM-DD", _day, "Inspected on {}. | The last check was on {}. | Passed on {}."
        ),
    }


def _incident() -> dict[str, _Fact]:
    return {
        "ticket": _Fact("string", _code, "Ticket {} is open. | Logged as {}. | See ticket {}."),
        "service": _Fact(
            "string",
            _among("checkout", "search", "billing", "login", "mail", "storage", "reporting", "backup"),
            "The {} service went down. | Requests to {} failed. | Alarms fired for {}.",
        ),
        "cause": _Fact(
            "string",
            _among(
                *("a full disk", "an expired certificate", "a bad deploy", "a power cut", "a memory leak"),
                *("a cut cable", "a slow query", "a wrong DNS record", "a failed fan", "a traffic spike"),
            ),
            "It was caused by {}. | We traced it to {}. | The logs point to {}.",
        ),
        "severity": _Fact(
            "string", _among("low", "medium", "high", "critical"), "Severity is {}. | Rated {}. | Impact: {}."
        ),
        "site": _Fact("string", _among(*words.TOWNS), "It hit the {} site. | Seen only in {}. | Site: {}."),
        "date": _Fact("YYYY-MM-DD", _day, "It began on {}. | This was on {}. | Date: {}."),
        "minutes_down": _Fact(
            "integer", _count(2, 600), "It lasted {} minutes. | Back after {} minutes. | Downtime was {} min."
        ),
        "failed_requests": _Fact(
            "integer", _count(10, 90_000), "{} requests failed. | We lost {} requests. | Failed requests: {}."
        ),
    }


def _among(*choices: str) -> _Draw:
    return lambda rng: rng.choice(choices)


def _count(least: int, most: int) -> _Draw:
    return lambda rng: str(rng.randint(least, most))


def _code(rng: Random) -> str:
    return f"{''.join(rng.choices(ascii_uppercase, k=2))}-{rng.randint(1000, 99_999)}"


def _article(rng: Random) -> str:
    return f"{rng.choice(words.ADJECTIVES)} {rng.choice(words.THINGS)}"


def _decimal(rng: Random) -> str:
    return f"{rng.uniform(0.5, 90):.2f}"


def _day(rng: Random) -> str:
    day = _FIRST_DAY + timedelta(rng.randrange(_DAYS))
    return rng.choice((f"{day}", f"{day.day} {day:%B %Y}", f"{day:%b} {day.day}, {day.year}"))
