"""In-process servers leak for good, so each batch of tests gets a process of its own."""

import sys

import pytest
from support import ROOT, run

BATCHES = [
    ["client/behaviours/test_ops.py", "client/behaviours/test_functions.py", "client/behaviours/test_parallel.py"],
    ["client/behaviours/test_connecting.py", "client/behaviours/test_updates.py"],
    ["faults/test_function_faults.py", "control/test_membership.py", "faults/test_network_faults.py"],
]


@pytest.mark.slow
@pytest.mark.parametrize("files", BATCHES, ids=["calls", "updates", "faults"])
def test_batch(files):
    paths = [ROOT / "tests" / name for name in files]
    assert " passed" in run([sys.executable, "-m", "pytest", "-q", "-x", "--in-process", *paths], cwd=ROOT).stdout
