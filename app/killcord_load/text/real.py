"""Text and code that people wrote, and that come with Python: its language reference and standard library."""

import ast
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from killcord import KillcordError
from killcord_load.client.values import ChatMessage, Query
from killcord_load.text.writer import SHORT_PROMPT_TOKENS, Writer

_PARAGRAPH_CHARACTERS = range(150, 600)
_LEAST_LETTERS = 0.78  # of a paragraph: tables, grammars and examples have fewer
_REQUESTS = ("Sum this up.", "Explain this simply.", "Give an example of this.", "What matters most here?")

_PACKAGES = (".", "asyncio", "email", "http", "importlib", "logging", "multiprocessing", "urllib")
_FUNCTION_LINES = range(26, 35)
_FUNCTION_CHARACTERS = range(1000, 1500)
_MOST_DOCSTRING = 0.25
_LEAST_USES = 3

# Python comes with no everyday questions.
_ASKERS = (
    "I am a student.",
    "I have little time.",
    "I am on a budget.",
    "I am new to this.",
    "I live alone.",
)
_FORMS = ("How do I {}?", "What is the best way to {}?", "Explain how to {}.", "Give me tips to {}.")
_TASKS = (
    *("bake bread", "sleep better", "plan a week of meals", "train for a first race", "grow tomatoes"),
    *("prepare for a job interview", "save for a holiday", "learn a language", "fix a flat tyre"),
    *("paint a room", "write a cover letter", "look after a kitten", "pack for a long trip"),
    *("give a short speech", "make good coffee", "choose a laptop", "move to another city"),
    *("study for an exam", "take better photos", "host a dinner", "start playing chess", "clean an oven"),
)


@dataclass(frozen=True, slots=True)
class LibraryFunction:
    source: str
    variable: str  # the one that it uses most


class RealWriter(Writer):
    """Paragraphs come in an order of the seed's, so that no two texts start alike for long."""

    def prose(self, tokens: int) -> str:
        room, text = self._characters(tokens), ""
        while len(text) <= room:
            for paragraph in self.rng.sample(_paragraphs(), len(_paragraphs())):
                if len(text) <= room:
                    text += paragraph + "\n\n"
        return text[: room + 1].rpartition(" ")[0]

    def question(self, tokens: int = SHORT_PROMPT_TOKENS) -> str:
        if tokens <= SHORT_PROMPT_TOKENS:
            asker, form, task = map(self.rng.choice, (_ASKERS, _FORMS, _TASKS))
            return f"{asker} {form.format(task)}"
        request = self.rng.choice(_REQUESTS)
        return f"{self.prose(tokens - len(request.split()) - 2)}\n\n{request}"

    def query(self, prompt: Sequence[ChatMessage], max_tokens: int) -> Query:
        """Without a seed, as most clients ask."""
        return Query(prompt, max_tokens, seed=None)


def draw_function(writer: Writer) -> LibraryFunction:
    """One of about 30 lines."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = sorted(module for package in _PACKAGES for module in (library / package).glob("*.py"))
    for module in writer.rng.sample(modules, len(modules)):
        if functions := list(_functions(module.read_text(encoding="utf-8", errors="replace"))):
            return writer.rng.choice(functions)
    raise KillcordError("this Python lacks the source of its standard library")


def _functions(module: str) -> Iterator[LibraryFunction]:
    lines = module.split("\n")
    for node in ast.walk(ast.parse(module)):
        if not isinstance(node, ast.FunctionDef):
            continue
        own = [line[node.col_offset :] for line in lines[node.lineno - 1 : node.end_lineno]]
        source = "\n".join(own)
        if len(own) not in _FUNCTION_LINES or len(source) not in _FUNCTION_CHARACTERS:
            continue
        names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        for variable, uses in Counter(name.id for name in names if name.id in assigned).most_common(1):
            if uses >= _LEAST_USES and len(ast.get_docstring(node) or "") <= _MOST_DOCSTRING * len(source):
                yield LibraryFunction(source, variable)


@cache
def _paragraphs() -> list[str]:
    from pydoc_data.topics import topics  # half a megabyte, which other workloads do without

    paragraphs = {" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n")}
    return sorted(
        paragraph
        for paragraph in paragraphs
        if len(paragraph) in _PARAGRAPH_CHARACTERS
        and sum(map(str.isalpha, paragraph)) >= _LEAST_LETTERS * len(paragraph)
    )
