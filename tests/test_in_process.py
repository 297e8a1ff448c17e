"""In-process servers leak for good, so each batch of tests gets a process of its own."""

import sys

import pytest
from support import ROOT, run

BATCHES = [
    ["behaviours/test_ops.py", "behaviours/test_functions.py", "behaviours/test_parallel.py"],
    ["behaviours/test_connecting.py", "behaviours/test_updates.py"],
    ["test_function_faults.py", "test_membership.py", "test_network_faults.py"],
]


@pytest.mark.parametrize("files", BATCHES, ids=["calls", "updates", "faults"])
def test_batch(files):
    paths = [ROOT / "tests" / name for name in files]
    assert " passed" in run([sys.executable, "-m", "pytest", "-q", "-x", "--in-process", *paths], cwd=ROOT).stdout
