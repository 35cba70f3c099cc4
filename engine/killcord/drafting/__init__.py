"""Guesses at a sequence's next tokens, and whether they are worth computing ahead."""
