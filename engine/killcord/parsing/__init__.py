"""A reply's text -> reasoning, answer and tool calls, in each model family's format."""
