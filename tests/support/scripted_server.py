"""`killcord serve` with a scripted model: python scripted_server.py BEHAVIOUR [FLAGS...]."""

import sys
import threading

import killcord
from killcord.testing import ScriptedBackend
from killcord.testing.vocabulary import TOOL_TEMPLATE
from killcord_server import cli, serve_command

BEHAVIOURS = {
    "babbles": lambda: ScriptedBackend(step_seconds=0.002, token_seconds=0.00001),
    "answers": lambda: ScriptedBackend("<think>\nHm.\n</think>\n\nYes.", chat_template=TOOL_TEMPLATE),
    "embeds": lambda: ScriptedBackend(dimensions=8),
    "hangs": lambda: ScriptedBackend(before_step=lambda step: threading.Event().wait()),
}


async def fetch(model, on_progress, with_head):
    return killcord.LocalModel(model, None)


if __name__ == "__main__":
    serve_command.fetch_model = fetch
    serve_command.open_engine = lambda local, **settings: killcord.open_engine(
        BEHAVIOURS[local.name](), **settings
    )
    sys.argv[1:1] = ["serve"]
    cli.main()
