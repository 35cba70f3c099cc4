"""Holds replies to their grammars. llguidance has no bound on its time, memory or stack that holds for
every grammar, so it runs in processes that have one, and that end when nobody waits for them."""
