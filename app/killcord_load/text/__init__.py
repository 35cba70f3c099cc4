"""Seeded English text of a given length in tokens."""
