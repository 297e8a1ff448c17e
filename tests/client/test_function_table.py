"""A function's first call, while other threads are in the middle of theirs."""

import os

import pytest
from support import python

pytestmark = pytest.mark.slow

# glibc overwrites what is freed, so that a call which reads a moved entry crashes.
OVERWRITING = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
SOURCE = """
    import sys, threading
    from concurrent.futures import ThreadPoolExecutor
    from cluster import Cluster

    def race(client):
        def function(body):
            traced = client.function(body)
            return traced if sys.argv[1] == "client" else traced.on("worker:0")

        def keep_calling():
            while not done.is_set():
                assert total(*[one] * 300).numpy() == 300

        one, done = client.tensor(1, "worker:1"), threading.Event()
        # A call reads its entry again after it has listed its inputs, so many inputs leave time for a move.
        total = function(lambda *tensors: client.op("AddN", list(tensors)))
        add = function(lambda tensor, number: tensor + number)
        total(*[one] * 300)
        with ThreadPoolExecutor(6) as threads:
            callers = [threads.submit(keep_calling) for _ in range(6)]
            try:
                assert [int(add(one, number)) for number in range(8)] == list(range(1, 9))
            finally:
                done.set()
        for caller in callers:
            caller.result()

    with Cluster({"worker": 2}, in_process=sys.argv[1] == "in-process task") as cluster:
        # Each name gets new contexts, whose tables start empty.
        for index in range(40):
            race(cluster.connect(name=f"client:{index}"))
            print(index, flush=True)
"""


@pytest.mark.parametrize("caller", ["client", "task", "in-process task"])
def test_new_functions_do_not_disturb_running_calls(caller):
    assert python(SOURCE, caller, env=os.environ | OVERWRITING).stdout.split()[-1] == "39"
