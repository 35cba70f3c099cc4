"""Run a local language model from trio. Work that nobody waits for stops."""

from killcord.chat.messages import Message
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
from killcord.events import CacheReport, Choice, Event, Finished, Logprob, Result, Text, Usage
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
    "KVType",
    "KillcordError",
    "LiveRequest",
    "Logprob",
    "Message",
    "ModelError",
    "Progress",
    "PromptTooLong",
    "QueueFull",
    "Reply",
    "ReplyClosed",
    "Request",
    "Result",
    "Settings",
    "Status",
    "Text",
    "Totals",
    "Usage",
    "open_engine",
]
