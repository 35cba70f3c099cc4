"""Run a local language model from trio. Work that nobody waits for stops."""

from killcord.chat.messages import Message
from killcord.chat.outputs import JsonObject, JsonSchema, OneOf, Output, Regex
from killcord.chat.tools import Tool, ToolCall, ToolChoice, UseTool
from killcord.embeddings import Embeddings
from killcord.engine import Engine
from killcord.errors import (
    EngineUnavailable,
    GenerationFailed,
    InvalidRequest,
    InvalidSettings,
    KillcordError,
    ModelError,
    PromptTooLong,
    QueueFull,
    ReplyCancelled,
    ReplyClosed,
)
from killcord.events import (
    CacheReport,
    Choice,
    Event,
    Finished,
    Logprob,
    Reasoning,
    Result,
    Text,
    ToolArguments,
    ToolCallFinished,
    ToolCallStarted,
    Usage,
)
from killcord.models import LocalModel
from killcord.observer import Observer
from killcord.offloading import Offloader
from killcord.opening import fetch_model, open_engine
from killcord.progress import Progress
from killcord.replies import EmbeddingGroup, Group, Reply
from killcord.requests import ChatRequest, CompletionRequest, Request, Sampling
from killcord.settings import KVType, Settings
from killcord.status import CacheStatus, EngineInfo, LiveRequest, Outcome, Span, Status, Totals

__all__ = [
    "CacheReport",
    "CacheStatus",
    "ChatRequest",
    "Choice",
    "CompletionRequest",
    "EmbeddingGroup",
    "Embeddings",
    "Engine",
    "EngineInfo",
    "EngineUnavailable",
    "Event",
    "Finished",
    "GenerationFailed",
    "Group",
    "InvalidRequest",
    "InvalidSettings",
    "JsonObject",
    "JsonSchema",
    "KVType",
    "KillcordError",
    "LiveRequest",
    "LocalModel",
    "Logprob",
    "Message",
    "ModelError",
    "Observer",
    "Offloader",
    "OneOf",
    "Outcome",
    "Output",
    "Progress",
    "PromptTooLong",
    "QueueFull",
    "Reasoning",
    "Regex",
    "Reply",
    "ReplyCancelled",
    "ReplyClosed",
    "Request",
    "Result",
    "Sampling",
    "Settings",
    "Span",
    "Status",
    "Text",
    "Tool",
    "ToolArguments",
    "ToolCall",
    "ToolCallFinished",
    "ToolCallStarted",
    "ToolChoice",
    "Totals",
    "Usage",
    "UseTool",
    "fetch_model",
    "open_engine",
]
