"""2,000 costly requests, half of them with a hang-up, beside one stream of the real model.

uv run python tests/benchmarks/siege.py [COUNT [SEED]]
"""

import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.processes import REAL, server_process
from support.siege import FLAGS, besiege

count = int(sys.argv[1]) if sys.argv[1:] else 2000
seed = int(sys.argv[2]) if sys.argv[2:] else random.randrange(10**6)
with server_process(*REAL, *FLAGS) as (process, url):
    siege = besiege(process, url, count, seed)
print(f"seed {seed}: {siege}")
siege.check()
