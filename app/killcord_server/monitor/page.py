"""The status page: one document, which may run only its own script and talk only to this server."""

import base64
import hashlib
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True, slots=True)
class Page:
    html: str
    headers: dict[str, str]


def load() -> Page:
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
