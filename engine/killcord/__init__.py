"""Run a local language model from trio. Work that nobody waits for stops."""

from killcord.chat.messages import Message
from killcord.chat.outputs import JsonObject, JsonSchema, OneOf, Output, Regex
from killcord.chat.tools import Tool, ToolCall, ToolChoice, UseTool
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
from killcord.opening import open_engine
from killcord.progress import Progress
from killcord.replies import Group, Reply
from killcord.requests import ChatRequest, CompletionRequest, Request
from killcord.settings import KVType, Settings
from killcord.status import CacheStatus, EngineInfo, LiveRequest, Status, Totals

__all__ = [
    "CacheReport",
    "CacheStatus",
    "ChatRequest",
    "Choice",
    "CompletionRequest",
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
    "Logprob",
    "Message",
    "ModelError",
    "OneOf",
    "Output",
    "Progress",
    "PromptTooLong",
    "QueueFull",
    "Reasoning",
    "Regex",
    "Reply",
    "ReplyClosed",
    "Request",
    "Result",
    "Settings",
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
    "open_engine",
]
