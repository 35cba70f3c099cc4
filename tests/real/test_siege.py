"""A short version of tests/benchmarks/siege.py."""

import sys

import pytest

from support.processes import REAL, server_process
from support.siege import FLAGS, besiege


@pytest.mark.skipif(sys.platform != "linux", reason="it reads and caps memory as Linux does")
def test_costly_requests_hurt_no_other(smollm):
    with server_process(*REAL, smollm, *FLAGS) as (process, url):
        besiege(process, url, count=100, seed=1).check()
