"""Which dialect is spoken at which path."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from killcord_server.dialects import anthropic, chat_completions, completions, openai
from killcord_server.dialects.base import JSON, Dialect, Failure
from killcord_server.dialects.messages import request as messages
from killcord_server.dialects.responses import request as responses

_MESSAGES = "/v1/messages"

ENDPOINTS: Mapping[str, Dialect] = MappingProxyType(
    {
        "/v1/chat/completions": chat_completions,
        "/v1/completions": completions,
        _MESSAGES: messages,
        "/v1/responses": responses,
    }
)


def error_body(path: str, failure: Failure) -> object:
    is_anthropic = f"{path}/".startswith(f"{_MESSAGES}/")
    return anthropic.error_body(failure) if is_anthropic else openai.error_body(failure)


def count_tokens_body(count: int) -> object:
    return {"input_tokens": count}


def models_body(cards: Sequence[JSON]) -> object:
    """One page, in the shapes of both SDKs."""
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return {"object": "list", "data": cards, "has_more": False, "first_id": first, "last_id": last}
