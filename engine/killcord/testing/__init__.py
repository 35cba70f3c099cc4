"""A scripted model for tests: pass a `ScriptedBackend` to `open_engine` in place of a name."""

from killcord.testing.scripted import ScriptedBackend, Step

__all__ = ["ScriptedBackend", "Step"]
