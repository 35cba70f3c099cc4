"""The bodies of /status and /timeline."""

import base64
import hashlib
import time
from collections import Counter
from dataclasses import asdict, dataclass, fields
from importlib.resources import files
from typing import Any

import msgspec
import psutil
import trio

from killcord import CacheStatus, Totals
from killcord_server.hosting import Models

_TIMELINE_SECONDS = 60


def status(models: Models, problem: str | None) -> dict[str, Any]:
    """The figures at the top are sums over the models."""
    statuses = {model.name: model.engine.status() for model in models.all if model.engine}
    totals = Counter(dict.fromkeys((field.name for field in fields(Totals)), 0))
    cache = Counter(dict.fromkeys((field.name for field in fields(CacheStatus)), 0))
    described: list[dict[str, Any]] = []
    for model in models.all:
        totals.update(model.totals())
        described.append({"name": model.name, "state": model.state})
        if model.engine:
            own = statuses[model.name]
            cache.update(asdict(own.cache))
            described[-1] |= asdict(model.engine.info) | {"running": own.running, "waiting": own.waiting}
    return {
        "running": sum(own.running for own in statuses.values()),
        "waiting": sum(own.waiting for own in statuses.values()),
        "healthy": problem is None,
        "problem": problem,
        "requests": [
            msgspec.to_builtins(live) | {"model": name}
            for name, own in statuses.items()
            for live in own.requests
        ],
        "cache": cache,
        "totals": totals,
        "most_steps_after_cancel": max((own.most_steps_after_cancel for own in statuses.values()), default=0),
        "models": described,
        "process": _process(),
    }


def timeline(models: Models) -> dict[str, Any]:
    now = time.monotonic()
    spans = {
        model.name: [
            span for span in model.engine.timeline() if now - (span.ended_at or now) < _TIMELINE_SECONDS
        ]
        for model in models.all
        if model.engine
    }
    return {"now": now, "spans": spans}


def _process() -> dict[str, int]:
    process = psutil.Process()
    return {
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "threads": process.num_threads(),
        "descriptors": getattr(process, "num_handles" if psutil.WINDOWS else "num_fds")(),
        "resident_bytes": process.memory_info().rss,
    }


@dataclass(frozen=True, slots=True)
class Page:
    html: str
    headers: dict[str, str]


def load_page() -> Page:
    """One document, which may run only its own script and talk only to this server."""
    html, script, style = (
        (files(__package__) / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "js", "css")
    )
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    return Page(html, {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"})


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
