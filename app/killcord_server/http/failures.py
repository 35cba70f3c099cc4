"""Any exception -> the status and code that a client is told."""

import logging

from werkzeug.exceptions import HTTPException

import killcord
from killcord_server.dialects.base import Failure
from killcord_server.hosting import UnknownModel

logger = logging.getLogger("killcord.http")


def failure_of(error: Exception) -> Failure:
    match error:
        case killcord.PromptTooLong():
            return Failure(400, "context_length_exceeded", str(error), error.field)
        case killcord.InvalidRequest():
            return Failure(400, "invalid_request", str(error), error.field)
        case killcord.QueueFull():
            return Failure(429, "queue_full", str(error))
        case killcord.EngineUnavailable():
            return Failure(503, "unavailable", str(error))
        case killcord.GenerationFailed():
            return Failure(500, "generation_failed", str(error))
        case killcord.ReplyCancelled(cause="deadline"):
            return Failure(504, "deadline_exceeded", "the request's X-Request-Timeout has passed")
        case killcord.ReplyCancelled():
            return Failure(499, "cancelled", "the request was cancelled by its id")
        case UnknownModel():
            return Failure(404, "model_not_found", str(error), "model")
        case killcord.ModelError():  # Its message has paths of this machine.
            cause = error.without_paths or "the server's log has the cause"
            return Failure(503, "load_failed", f"the model could not be loaded: {cause}")
        case HTTPException(code=int(status)):
            return Failure(status, error.name.lower().replace(" ", "_"), error.description or error.name)
    return Failure(500, "internal_error", "the server failed; its log has the details")


def reported(error: Exception) -> Failure:
    """The same, and logs what the client is not told."""
    failure = failure_of(error)
    if failure.code == "load_failed":
        logger.error("%s", error)
    elif failure.code == "internal_error":
        logger.error("A request failed.", exc_info=error)
    return failure
