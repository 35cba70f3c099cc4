"""20,000 hang-ups of all kinds on the scripted backend, and 2,000 on the real model.

It takes about ten minutes: uv run python tests/benchmarks/soak.py [scripted|real]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.processes import REAL, SCRIPTED, server_process
from support.soak import QUICK, soak

ON_THE_REAL_MODEL = QUICK | {"rate": 20, "prefill_tokens": 400, "patience_seconds": 0.5, "patient_tokens": 32}
SOAKS = {
    "scripted": ([*SCRIPTED, "babbles"], 2000, 20_000, QUICK),
    "real": (REAL, 400, 2000, ON_THE_REAL_MODEL),
}

for name in sys.argv[1:] or SOAKS:
    command, warm_up, hangups, plan = SOAKS[name]
    with server_process(*command) as (_, url):
        report, before, after = soak(url, warm_up, hangups, **plan)
    print(f"{name}: {report.hangups} hang-ups, {len(report.failures)} patient requests failed")
    print(f"  before: {before['process']}\n  after:  {after['process']}")
    print(f"  most steps after a cancellation: {after['most_steps_after_cancel']}; totals: {after['totals']}")
