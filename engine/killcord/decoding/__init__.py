"""Logits -> tokens -> events, and the decision that a reply has ended."""
