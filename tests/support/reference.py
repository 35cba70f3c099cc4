"""What the reference implementation gives for the real model; the file says how it was run."""

import json
from pathlib import Path

REFERENCE = json.loads(Path(__file__).with_suffix(".json").read_bytes())
MODEL = REFERENCE["chat_model"]
