"""The short version of the soak, and a replica's death in a storm."""

import trio

from killcord_load.storm import StormPlan, run_storm
from support.processes import SCRIPTED, haproxy, needs_haproxy, server_process
from support.soak import QUICK, soak


def test_thousands_of_hang_ups_of_all_kinds_leave_nothing_behind():
    with server_process(*SCRIPTED, "babbles") as (_, url):
        # On a slow machine, two thirds leave before they reach the engine.
        _, before, after = soak(
            url,
            warm_up=1500,
            hangups=2400,
            threads=100,
            **QUICK | {"rate": 150, "burst": 10, "patience_seconds": 0.8},
        )
    assert after["totals"]["cancelled"] - before["totals"]["cancelled"] > 500


@needs_haproxy
def test_killing_a_replica_in_a_storm_fails_only_the_requests_that_were_on_it():
    with (
        server_process(*SCRIPTED, "babbles") as (doomed, first),
        server_process(*SCRIPTED, "babbles") as (_, second),
        haproxy(first, second) as port,
    ):

        def kill_half_way(progress):
            if progress.hangups >= 150:
                doomed.kill()

        options = QUICK | {"rate": 100, "patients": 12, "patient_tokens": 100, "read_status": False}
        report = trio.run(
            run_storm, StormPlan(f"http://127.0.0.1:{port}", seed=3, hangups=400, **options), kill_half_way
        )

    # Each patient client had at most one request on it, and none that it sent later failed.
    assert 1 <= len(report.failures) <= 12
    assert {failure.headers.get("x-replica", "one") for failure in report.failures} == {"one"}
    death = min(failure.failed_seconds for failure in report.failures)
    assert all(failure.started_seconds <= death for failure in report.failures)
    assert report.recovery_seconds is not None
