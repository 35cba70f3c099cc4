"""A request's prompt, without an engine."""

from datetime import datetime

from killcord.grammar.constraints import write_grammar

NOW = datetime(2027, 1, 1)


def prepared(prompter, request):
    return prompter.prepare(request, 10**7, NOW)


def grammar_of(prompter, request):
    constraint = prepared(prompter, request).constraint
    return constraint and write_grammar(constraint)


def prompt_of(prompter, request):
    return prepared(prompter, request).prompt


def prompt_ids(prompter, request):
    return prompt_of(prompter, request).tokens.tolist()
