"""What Anthropic's endpoints have in common."""

from datetime import UTC, datetime

from killcord_server.dialects.base import JSON, Failure

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(failure: Failure) -> JSON:
    kind = _ERROR_TYPES.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
    message = failure.message
    if failure.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # the shape has no code, so agents look for these words
    elif failure.field and failure.field not in message:
        message = f"{failure.field}: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def model_fields(name: str, created: int, ctx: int | None) -> JSON:
    return {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": ctx,
    }
