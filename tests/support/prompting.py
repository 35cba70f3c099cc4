"""A request's prompt, without an engine."""

from datetime import datetime


def prompt_of(prompter, request):
    return prompter.prepare(request, 10**6, datetime(2027, 1, 1), lambda: None).prompt


def prompt_ids(prompter, request):
    return prompt_of(prompter, request).tokens.tolist()
