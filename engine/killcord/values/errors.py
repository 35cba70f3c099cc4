"""Everything that Killcord raises on purpose."""


class KillcordError(Exception):
    """The base of Killcord's errors. The message is one line that names the cause."""


class ModelError(KillcordError):
    """The model cannot be found, downloaded, imported or loaded."""

    without_paths: str | None = None  # the message as a client may see it, where it can be put so


class InvalidSettings(KillcordError, ValueError):
    """The engine cannot be opened with these settings."""


class InvalidRequest(KillcordError, ValueError):
    """The request is refused as it stands; `field` names the part at fault, where one is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class PromptTooLong(InvalidRequest):
    """The prompt leaves no room for a reply. Prompts are never cut to fit."""


class QueueFull(KillcordError):
    """Every slot and every place in the queue is taken. Try again later."""


class EngineUnavailable(KillcordError):
    """The engine is closed, its backend has stopped answering, or its model's file was written to."""


class GenerationFailed(KillcordError):
    """The backend failed in a step that this request was part of."""


class ReplyCancelled(KillcordError):
    """A reply was read after its `cancel` was called; `cause` is what that was given."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the request was cancelled ({cause})")
        self.cause = cause


class ReplyClosed(KillcordError, RuntimeError):
    """A reply was read after its `async with` block had ended."""
