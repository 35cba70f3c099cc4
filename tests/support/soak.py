"""Storms against a server in a process of its own, and what must hold after them."""

import time

import httpx
import trio

from killcord_load.storm import StormPlan, run_storm
from killcord_server.process import QUIET_SECONDS

# Small prompts and little patience, so that hundreds of clients a second can come and go.
QUICK = {
    "rate": 300,
    "burst": 20,
    "concurrency": 100,
    "prefill_tokens": 1500,
    "patience_seconds": 0.08,
    "hold_seconds": 0.1,
    "baseline_seconds": 0.5,
    "patient_tokens": 16,
    "max_recovery_seconds": 30,
}


def at_rest(url, threads=None):
    """The server's status once trio's idle helper threads, which stay for 10 seconds, have gone."""
    time.sleep(2 * QUIET_SECONDS + 0.5)
    deadline = time.monotonic() + 15
    while True:
        status = httpx.get(url + "/status").json()
        if (threads and status["process"]["threads"] <= threads) or time.monotonic() > deadline:
            return status
        time.sleep(0.2)


def soak(url, warm_up, hangups, threads=None, **plan):
    """Gives the storm's report, and the status before and after it."""
    assert trio.run(run_storm, StormPlan(url, seed=1, hangups=warm_up, **plan)).passed
    before = at_rest(url, threads)
    report = trio.run(run_storm, StormPlan(url, seed=2, hangups=hangups, **plan))
    after = at_rest(url, before["process"]["threads"])

    assert (report.hangups >= hangups, list(report.failures)) == (True, [])
    assert (after["running"], after["waiting"]) == (0, 0)
    assert after["most_steps_after_cancel"] <= 1
    for name in ("tasks", "threads", "descriptors"):
        assert after["process"][name] <= before["process"][name], name
    growth = after["process"]["resident_bytes"] / before["process"]["resident_bytes"]
    assert growth <= 1.05, growth
    totals = after["totals"]
    assert totals["started"] == totals["finished"] + totals["cancelled"] + totals["failed"]
    return report, before, after
