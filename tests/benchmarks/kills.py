"""200 kills in the middle of writing the cache: uv run python tests/benchmarks/kills.py"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.kills import kill_while_writing

with tempfile.TemporaryDirectory() as folder:
    found = [kill_while_writing(folder, seed) for seed in range(200)]
print(f"{len(found)} kills and no wrong token; {sum(map(bool, found))} next starts found {sum(found)} tokens")
