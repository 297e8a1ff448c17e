"""The order in which calls run, with work that is only Python."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import python

from cluster.client.calls.scheduler import AbandonedError, Call, Scheduler


def new_scheduler(cancelled=None):
    return Scheduler(lambda call: call.work(call), (cancelled if cancelled is not None else []).append)


def submit(scheduler, work, task="a:0", asynchronous=True, **options):
    scheduler.submit(call := Call("work", (task,), work, **options), asynchronous)
    return call


@given(st.lists(st.sampled_from(["a:0", "b:0", "c:0"]), max_size=40))
def test_calls_that_touch_a_task_run_in_the_order_written(tasks):
    scheduler, ran = new_scheduler(), []
    calls = [submit(scheduler, lambda _, n=n: ran.append(n), task, touches=(task,)) for n, task in enumerate(tasks)]
    assert all(call.wait(30) for call in calls)
    for task in set(tasks):
        assert [n for n in ran if tasks[n] == task] == [n for n, other in enumerate(tasks) if other == task]
    assert not scheduler.snapshot()


def test_a_call_waits_for_what_it_needs_and_for_nothing_else():
    scheduler, release = new_scheduler(), threading.Event()
    first = submit(scheduler, lambda _: release.wait(30), touches=("a:0",))
    second = submit(scheduler, lambda _: first.result, "b:0", needs=[first])
    assert submit(scheduler, lambda _: 1, "b:0", touches=("b:0",)).outcome() == 1
    assert not second.is_started
    release.set()
    assert second.outcome() is True


def test_a_call_that_is_given_up_before_it_commits_has_no_effect():
    scheduler, started, release, ended = new_scheduler(), threading.Event(), threading.Event(), threading.Event()

    def work(call):
        started.set()
        release.wait(30)
        with pytest.raises(AbandonedError):
            scheduler.commit(call)
        ended.set()

    call = submit(scheduler, work)
    assert started.wait(30)
    scheduler.abandon(call, TimeoutError, fence=True)
    release.set()
    assert ended.wait(30) and isinstance(call.error, TimeoutError) and not call.is_committed


def test_a_write_that_timed_out_stays_ahead_of_later_work():
    scheduler, committed, release = new_scheduler(), threading.Event(), threading.Event()
    work = lambda call: (scheduler.commit(call), committed.set(), release.wait(30))  # noqa: E731
    write = submit(scheduler, work, asynchronous=False, touches=("a:0",), writes=("a:0",))
    assert committed.wait(30)
    scheduler.abandon(write, TimeoutError, fence=True)
    read = submit(scheduler, lambda _: release.is_set(), asynchronous=False, touches=("a:0",))
    assert write.is_done and not read.is_started
    release.set()
    assert read.outcome() is True


def test_a_blocked_call_holds_up_only_its_own_thread():
    scheduler, release = new_scheduler(), threading.Event()
    blocked = submit(scheduler, lambda _: release.wait(30), touches=("a:0",), blocks=True)
    own = submit(scheduler, lambda _: None, touches=("a:0",))
    assert not own.is_started
    other = threading.Thread(target=submit, args=(scheduler, lambda _: release.set()), kwargs={"touches": ("a:0",)})
    other.start()
    assert blocked.outcome() is True and own.wait(30)
    other.join()


def test_a_signal_that_another_thread_receives_ends_a_wait():
    python("""
        import signal, threading
        from cluster.client.calls.scheduler import Call

        # A shell's background job starts with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGINT)).start()
        try:
            Call("never run", ("a:0",), print).wait(None)
        except KeyboardInterrupt:
            pass
    """)
