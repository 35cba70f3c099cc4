"""A request's prompt, without an engine."""

from datetime import datetime

NOW = datetime(2027, 1, 1)


def prepared(prompter, request):
    return prompter.prepare(request, 10**7, NOW, lambda: None)


def prompt_of(prompter, request):
    return prepared(prompter, request).prompt


def prompt_ids(prompter, request):
    return prompt_of(prompter, request).tokens.tolist()
