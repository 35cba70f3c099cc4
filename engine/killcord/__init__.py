"""Run a local language model from trio. Work that nobody waits for stops."""

from killcord.backend.lending import Loan, lend_devices
from killcord.backend.unused_gpu import unused_gpu_advice
from killcord.models import LocalModel
from killcord.offloading import Offloader
from killcord.runtime.engine import Engine
from killcord.runtime.opening import fetch_model, open_engine, plan_model
from killcord.runtime.replies import EmbeddingGroup, Group, Reply
from killcord.values.errors import (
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
from killcord.values.events import (
    CacheReport,
    Choice,
    Embeddings,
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
from killcord.values.memory_plan import DeviceShare, MemoryPlan
from killcord.values.messages import Message
from killcord.values.observer import Observer, Progress
from killcord.values.outputs import JsonObject, JsonSchema, OneOf, Output, Regex
from killcord.values.requests import ChatRequest, CompletionRequest, Request, Sampling
from killcord.values.settings import KVType, Settings
from killcord.values.status import (
    CacheStatus,
    DraftSource,
    EngineInfo,
    LiveRequest,
    Outcome,
    Span,
    Status,
    Totals,
)
from killcord.values.tools import Tool, ToolCall, ToolChoice, UseTool

__all__ = [
    "CacheReport",
    "CacheStatus",
    "ChatRequest",
    "Choice",
    "CompletionRequest",
    "DeviceShare",
    "DraftSource",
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
    "Loan",
    "LocalModel",
    "Logprob",
    "MemoryPlan",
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
    "lend_devices",
    "open_engine",
    "plan_model",
    "unused_gpu_advice",
]
