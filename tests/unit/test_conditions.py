"""What the proxy does to one call under the faults in force."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster import ConfigError
from cluster.faults.black_hole import BlackHole
from cluster.faults.delay import Delay
from cluster.faults.fail_rpc import FailRpc
from cluster.faults.limit_bandwidth import LimitBandwidth
from cluster.faults.partition import Partition
from cluster.network.conditions import Conditions, RefusalError
from cluster.topology.names import TaskName

TASKS = [TaskName("a:0"), TaskName("b:0"), TaskName("c:0")]
LINK = {"source": "a:0", "target": "b:0"}


def make(kind, **fields):
    return kind.parse(fields, TASKS, [])


def failures(fault, count):
    async def attempt():
        conditions, failed = Conditions(), []
        conditions.replace({1: fault})
        for number in range(1, count + 1):
            try:
                await conditions.admit("a:0", "b:0", "RecvTensor", b"")
            except RefusalError:
                failed.append(number)
            # Another fault that comes and goes must not disturb the count.
            conditions.replace({1: fault, 2: make(FailRpc, task="c:0")} if number % 2 else {1: fault})
        return failed

    return asyncio.run(attempt())


def fate(fault, send):
    """What becomes of a message: it passes, is refused, or is held until the undo."""

    async def attempt():
        conditions = Conditions()
        conditions.replace({1: fault})
        sending = asyncio.ensure_future(send(conditions))
        await asyncio.sleep(0)
        if sending.done():
            return "refused" if sending.exception() else "passes"
        conditions.replace({})
        await asyncio.wait_for(sending, 30)
        return "held"

    return asyncio.run(attempt())


@pytest.mark.parametrize(
    ("fault", "fates"),
    [
        (make(Partition, **LINK), "refused refused held refused passes"),
        (make(Partition, **LINK, one_way=True), "refused passes held refused passes"),
        (make(BlackHole, **LINK), "held held held held passes"),
        (make(BlackHole, **LINK, one_way=True), "held passes held held passes"),
        (make(Delay, **LINK, seconds="1h"), "held held passes held passes"),
        (make(Delay, **LINK, seconds="1h", one_way=True), "held passes passes passes passes"),
        (make(FailRpc, task="b:0"), "refused passes passes passes refused"),
    ],
    ids=str,
)
def test_each_fault_hits_what_it_says(fault, fates):
    messages = [
        lambda conditions: conditions.admit("a:0", "b:0", "RecvTensor", b""),
        lambda conditions: conditions.admit("b:0", "a:0", "RecvTensor", b""),
        lambda conditions: conditions.admit("a:0", "b:0", "UpdateContext", b""),
        lambda conditions: conditions.answer("a:0", "b:0", 1),
        lambda conditions: conditions.admit("c:0", "b:0", "RecvTensor", b""),
    ]
    assert [fate(fault, send) for send in messages] == fates.split()


@pytest.mark.parametrize(
    ("fields", "failed"),
    [
        ({}, [1, 2, 3, 4, 5]),
        ({"times": 2}, [1, 2]),
        ({"nth": 3}, [3]),
        ({"nth": 2, "times": 3}, [2, 3, 4]),
        ({"probability": 0}, []),
        ({"method": "enqueue"}, []),
    ],
)
def test_fail_rpc_counts(fields, failed):
    assert failures(make(FailRpc, task="b:0", **fields), 5) == failed


def test_a_probability_is_met_and_its_seed_decides():
    one, again, two = (failures(make(FailRpc, task="b:0", probability=0.25, seed=seed), 2000) for seed in (1, 1, 2))
    assert one == again != two
    assert 420 < len(one) < 580
    assert failures(make(FailRpc, task="b:0", probability=0.25, seed=1, times=3), 2000) == one[:3]


@pytest.mark.parametrize("probability", [-0.1, 1.5, "nan", "often"])
def test_a_bad_probability_is_refused(probability):
    with pytest.raises(ConfigError, match=r"from 0 to 1|wanted a number"):
        make(FailRpc, task="b:0", probability=probability)


@given(st.integers(0, 100), st.integers(1, 100))
def test_jitter_spreads_the_delay_within_its_bounds(seconds, jitter):
    fault = make(Delay, **LINK, seconds=seconds, jitter=jitter)
    held = [fault.on_message("a:0", "b:0", 1, {}) for _ in range(200)]
    assert max(0, seconds - jitter) <= min(held) <= seconds < max(held) <= seconds + jitter


def test_messages_on_a_narrow_link_take_turns_in_each_direction():
    fault, memory = make(LimitBandwidth, **LINK, bytes_per_second=1), {}
    held = [fault.on_message(*ends, 1000, memory) for ends in (("a:0", "b:0"), ("a:0", "b:0"), ("b:0", "a:0"))]
    assert held == pytest.approx([1000, 2000, 1000], abs=60)
