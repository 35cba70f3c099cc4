"""A request -> the tokens of its prompt."""
