"""A request's prompt, without an engine."""

from datetime import datetime


def prompt_ids(prompter, request):
    return prompter.prompt(request, datetime(2027, 1, 1), lambda: None).tolist()
