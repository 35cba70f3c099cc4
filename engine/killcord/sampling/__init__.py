"""Logits -> the next token. Synchronous, and the same for every backend."""
