"""Any exception -> the status and code that a client is told."""

import logging

from werkzeug.exceptions import HTTPException

import killcord
from killcord_server.dialects.base import Failure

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
        case HTTPException(code=int(status)):
            return Failure(status, error.name.lower().replace(" ", "_"), error.description or error.name)
    logger.error("A request failed unexpectedly.", exc_info=error)
    return Failure(500, "internal_error", "the server failed; its log has the details")
