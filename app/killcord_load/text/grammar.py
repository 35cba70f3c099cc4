"""English sentences, drawn from rules."""

import re
from collections.abc import Iterable, Mapping, Sequence
from random import Random
from types import MappingProxyType

from killcord_load.text import words

_SYMBOL = re.compile(r"<(\w+)>")
_A_BEFORE_VOWEL = re.compile(r"\ba(?= [aeiou])")
_CONSONANT_Y = re.compile(r"(?<=[^aeiou])y$")


def _plural(nouns: Iterable[str]) -> list[str]:
    stems = (_CONSONANT_Y.sub("ie", noun) for noun in nouns)
    return [stem + ("es" if stem.endswith(("s", "x", "ch", "sh")) else "s") for stem in stems]


def _past(verbs: Iterable[str]) -> list[str]:
    return [_CONSONANT_Y.sub("i", verb).removesuffix("e") + "ed" for verb in verbs]


def _either(text: str) -> list[str]:
    return [choice.strip() for choice in text.split("|")]


# No rule has three fixed words in a row: those would be there for n-gram drafting to copy.
_RULES: Mapping[str, Sequence[str]] = MappingProxyType(
    {
        "statement": _either("""
            <clause>. | <clause> <where>. | <when>, <clause>. | <clause> <link> <clause>.
            | <link> <clause>, <clause>. | <clause>, <joint> <clause>. | <opener>, <clause> <when>.
            | <who> <said> that <clause>. | <where>, <who> <did> and <did>. | <clause>; <clause>.
            | <who>, who <did>, <did> <when>. | "<clause>," <said> <name>. | <who> <did> <where> <when>.
            | <who> <said> <what> was <adjective>, <joint> <clause>. | <who> <did> to <do>.
        """),
        "request": _either("""
            Explain why <clause>. | Describe how <clause> <where>. | Write about <who>, who <did>.
            | Why would <who> <do> <when>? | How could <who> <do> <where>? | Discuss whether <clause>.
            | What happened <link> <clause>? | Imagine that <clause>, and continue.
            | Tell how <who> <did> <when>. | Suggest ways to <do> <where>. | Compare <what> with <what>.
        """),
        "clause": _either("""
            <who> <did> | <who> <did> | <who> <did> | <who> <adverb> <did> | <who> <modal> <do>
            | <who> <tried> to <do> | <what> <seemed> <adjective> | <matter> <seemed> <judgment>
            | <what> <got> <handled> by <who> | <who> <seemed> <trait> | <matter> <met> <whom>
        """),
        "did": _either("""
            <handled> <what> | <handled> <what> | <weighed> <matter> | <met> <whom> | <moved> <where>
            | <handled> <what> for <whom> | <weighed> <matter> with <whom> | <moved> <when>
        """),
        "do": _either("<handle> <what> | <weigh> <matter> | <meet> <whom> | <move> <where>"),
        "who": _either("<whom> | <whom> | <whom> | <whom> | <whom> | <pronoun>"),
        "whom": _either("""
            <name> | <name> | <one> <person> | <one> <trait> <person> | <name>'s <person>
            | <one> <person> from <town> | <name> and <name>
        """),
        "what": _either("""
            <one> <thing> | <one> <adjective> <thing> | <name>'s <thing> | <one> <adjective> <thing>
            | <one> <person>'s <thing> | <one> <thing> of <adjective> <things> | <one> <place> <thing>
            | <one> <thing> with <many> <things>
        """),
        "matter": _either("""
            <one> <idea> | <one> <judgment> <idea> | <name>'s <idea> | <one> <idea> about <many> <things>
            | <one> <idea> of <many> <people>
        """),
        "where": _either("""
            <near> <one> <place> | <near> <one> <adjective> <place> | in <town> | <near> <name>'s <place>
            | among <many> <things>
        """),
        "when": _either("""
            <which> <time> | <during> the <event> | <during> <name>'s <event> | <number> <spans> <ago>
            | for <number> <spans> | in <century><digit><digit>
        """),
        "one": _either("the | the | the | the | a | a | a | this | that | her | his | their | our | another"),
        "many": _either("<number> | <number> | several | some | many | those | these | other | countless"),
        "pronoun": _either("he | she | someone | nobody | everyone"),
        "modal": _either("would | could | might | should | must | will | cannot | did not | would never"),
        "tried": _either("tried | wanted | refused | hoped | agreed | began | forgot | managed | promised"),
        "seemed": _either("was | was | seemed | looked | became | remained | appeared | proved | felt"),
        "got": _either("was | was <adverb> | had been | is | will be | got"),
        "joint": _either("and | and | but | so | yet | or | though"),
        "which": _either("last | next | that | every | one | each | this"),
        "during": _either("during | after | before | until | since | throughout"),
        "spans": _either("minutes | hours | days | weeks | months | years"),
        "ago": _either("ago | later | earlier"),
        "century": _either("17 | 18 | 19"),
        "digit": "0123456789",
        "person": words.PEOPLE,
        "people": _plural(words.PEOPLE),
        "thing": words.THINGS,
        "things": _plural(words.THINGS),
        "place": words.PLACES,
        "idea": words.IDEAS,
        "adjective": words.ADJECTIVES,
        "trait": words.TRAITS,
        "judgment": words.JUDGMENTS,
        "handle": words.HANDLING,
        "handled": _past(words.HANDLING),
        "weigh": words.WEIGHING,
        "weighed": _past(words.WEIGHING),
        "meet": words.MEETING,
        "met": _past(words.MEETING),
        "move": words.MOVING,
        "moved": _past(words.MOVING),
        "said": words.SAYING,
        "adverb": words.ADVERBS,
        "name": words.NAMES,
        "town": words.TOWNS,
        "time": words.TIMES,
        "event": words.EVENTS,
        "number": words.NUMBERS,
        "near": words.NEAR,
        "link": words.LINKS,
        "opener": words.OPENERS,
    }
)


def statement(rng: Random) -> str:
    return _sentence("<statement>", rng)


def request(rng: Random) -> str:
    """A question or an instruction that invites a long answer."""
    return _sentence("<request>", rng)


def phrase(pattern: str, rng: Random) -> str:
    """The pattern, with each <symbol> in it drawn from its rule."""
    return _SYMBOL.sub(lambda symbol: phrase(rng.choice(_RULES[symbol[1]]), rng), pattern)


def _sentence(pattern: str, rng: Random) -> str:
    text = _A_BEFORE_VOWEL.sub("an", phrase(pattern, rng))
    through_first_letter = 2 if text.startswith('"') else 1
    return text[:through_first_letter].upper() + text[through_first_letter:]
