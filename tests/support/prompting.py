"""A request's prompt, without an engine."""

from datetime import datetime


def prompt_of(prompter, request):
    return prompter.prompt(request, 10**6, datetime(2027, 1, 1), lambda: None)


def prompt_ids(prompter, request):
    return prompt_of(prompter, request).tokens.tolist()
