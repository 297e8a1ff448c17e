"""Runs calls on other threads, in the order that they were written.

TensorFlow's calls cannot be interrupted, so the caller only ever waits for another thread. That is what gives
every call a deadline, and lets Ctrl-C through.
"""

import itertools
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from cluster.errors import Code, RemoteError
from cluster.native.context import Cancellation
from cluster.topology.names import TaskName

_PURE_CALLS_AT_ONCE = 2
# A signal that comes just before a wait, or to another thread, does not end it. Its handler runs between two waits.
_SIGNAL_CHECK_SECONDS = 0.5


class AbandonedError(Exception):
    """Stops a call that nobody waits for any more, before it takes effect."""


class Call:
    """One unit of remote work.

    It follows the calls that it `needs`, and earlier calls that touch the state of the same tasks (`touches`).
    It is *done* when waiters have their answer, and *settled* when later calls may start.
    """

    result: Any = None
    error: BaseException | None = None
    cancellation: Cancellation | None = None
    # Of a call that can block: when it was sent, the sending thread's CPU clock, and its error once cancelled.
    sent_at = 0.0
    sender_clock: int | None = None
    interruption: BaseException | None = None
    # Set by an engine if the call may share a request with others.
    batchable: object = None
    # Whether its result shows state. If not, a write before it that failed is no reason to fail it too.
    reads = True
    is_done = is_settled = is_started = is_committed = is_asynchronous = is_throttled = False

    def __init__(
        self,
        what: str,
        tasks: tuple[TaskName, ...],
        work: Callable[[Call], Any],
        *,
        needs: Sequence[Call] = (),
        touches: tuple[TaskName, ...] = (),
        writes: tuple[TaskName, ...] = (),
        blocks: bool = False,
    ) -> None:
        self.what = what
        self.tasks = tasks
        self.work: Callable[[Call], Any] | None = work
        self.needs = needs
        self.touches = touches
        self.writes = writes
        self.blocks = blocks
        # The task that the call is dealing with at the moment, and the lives that it found its tasks in.
        self.focus = tasks[0]
        self.lives: dict[TaskName, int] = {}
        self.may_stall = blocks
        self.lanes: list[Hashable] = []
        self.followers: list[Call] = []
        self.unsettled_predecessors = 0
        self._pending = threading.Lock()
        self._pending.acquire()

    def wait(self, timeout: float | None) -> bool:
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        while not self.is_done and (left := give_up - time.monotonic()) > 0:
            if self._pending.acquire(timeout=min(left, _SIGNAL_CHECK_SECONDS)):
                self._pending.release()
        return self.is_done

    def outcome(self) -> Any:
        """Waits without limit, so it is for worker threads."""
        self.wait(None)
        if self.error:
            raise self.error
        return self.result

    def conclude(self, result: Any, error: BaseException | None) -> None:
        if not self.is_done:
            self.result, self.error, self.is_done = result, error, True
            self._pending.release()


class Scheduler:
    def __init__(self, run: Callable[[Call], Any], cancel: Callable[[Call], None]) -> None:
        self._run = run
        self._cancel = cancel
        self._lock = threading.RLock()
        self._tails: dict[Hashable, list[Call]] = {}
        self._running_pure: dict[tuple[TaskName, ...], int] = defaultdict(int)
        self._waiting_pure: dict[tuple[TaskName, ...], deque[Call]] = defaultdict(deque)
        self.unsettled: dict[Call, None] = {}

    def submit(self, call: Call, asynchronous: bool) -> None:
        try:
            self._enter(call, asynchronous)
        except KeyboardInterrupt:
            self._withdraw(call)
            raise

    def _withdraw(self, call: Call) -> None:
        """The call may be half entered, and would then hold up its tasks for good."""
        with self._lock:
            if not call.is_committed:
                call.conclude(None, RemoteError(f"{call.what} was interrupted.", Code.CANCELLED, call.focus))
                call.unsettled_predecessors = sum(call in other.followers for other in self.unsettled)
                if not call.unsettled_predecessors and call in self.unsettled:
                    self._settle(call)

    def _enter(self, call: Call, asynchronous: bool) -> None:
        with self._lock:
            call.is_asynchronous = asynchronous
            self.unsettled[call] = None
            predecessors = {need for need in call.needs if not need.is_done}
            thread = threading.get_ident()
            for task in call.touches if self._tails else ():
                predecessors.update(self._tails.get(task, ()), self._tails.get((thread, task), ()))
            for predecessor in predecessors:
                predecessor.followers.append(call)
                call.may_stall |= predecessor.may_stall
            if asynchronous:
                # A call that may stall holds up only its own thread, since another thread may be what frees it.
                call.lanes = [(thread, task) if call.may_stall else task for task in call.touches]
                self._tails.update({lane: [call] for lane in call.lanes})
            call.unsettled_predecessors = len(predecessors)
            if not predecessors:
                self._make_ready(call)

    def commit(self, call: Call, cancellable: bool = False) -> Cancellation | None:
        """Called just before the step that has an effect. From here on, giving up leaves the outcome unknown."""
        with self._lock:
            if call.is_done:
                raise AbandonedError
            call.is_committed = True
            if call.blocks:
                call.sent_at = time.monotonic()
                call.sender_clock = time.pthread_getcpuclockid(threading.get_ident())
            call.cancellation = Cancellation() if cancellable else None
            return call.cancellation

    def interrupt(self, call: Call, make_error: Callable[[], BaseException]) -> bool:
        """Begin to cancel a blocked call, which then ends with that error unless it succeeds first.

        False if the call is not one that can block, or has not been sent.
        """
        with self._lock:
            if call.is_settled or not (call.blocks and call.is_committed):
                return False
            if not call.interruption:
                call.interruption = make_error()
                in_background(lambda: self._cancel(call))
            return True

    def abandon(self, call: Call, make_error: Callable[[], BaseException], *, fence: bool) -> None:
        """Give the call's waiters an error now. With `fence`, a write under way stays ahead of later work."""
        with self._lock:
            # A call that is done but not settled has been given up once, and is a fence that may now be lifted.
            if call.is_settled or (call.is_done and fence):
                return
            # It may have been sent just now.
            fence |= self.interrupt(call, make_error)
            call.conclude(None, make_error())
            for waiter in call.followers:
                if call in waiter.needs and not waiter.is_asynchronous:
                    waiter.conclude(None, call.error)
            if fence and call.is_committed and call.writes:
                for task in call.writes:
                    call.lanes.append(task)
                    self._tails.setdefault(task, []).append(call)
                return
            if call.cancellation:
                in_background(lambda: self._cancel(call))
            if call.is_started:
                self._settle(call)

    def snapshot(self, limit: int | None = None) -> list[Call]:
        """Unsettled calls, the oldest first."""
        with self._lock:
            return list(itertools.islice(self.unsettled, limit))

    def oldest(self) -> Call | None:
        with self._lock:
            return next((call for call in self.unsettled if not call.is_done), None)

    def _make_ready(self, call: Call) -> None:
        if call.is_asynchronous and not (call.touches or call.is_done):
            # Nothing orders pure calls, and thousands sent to a paused task must not take a thread each.
            if self._running_pure[call.tasks] >= _PURE_CALLS_AT_ONCE:
                self._waiting_pure[call.tasks].append(call)
                return
            self._running_pure[call.tasks] += 1
            call.is_throttled = True
        call.is_started = True
        _workers.start(lambda: self._perform(call))

    def _perform(self, call: Call) -> Callable[[], None]:
        result, error = None, None
        try:
            if not call.is_done:
                result = self._run(call)
        except BaseException as raised:
            # The frames would keep the call's inputs alive on their tasks.
            error = raised.with_traceback(None)
            error.__context__ = None
        call.work, call.batchable, call.needs = None, None, ()

        def finish() -> None:
            with self._lock:
                call.conclude(result, error)
                self._settle(call)

        return finish

    def _settle(self, call: Call) -> None:
        if call.is_settled:
            return
        call.is_settled = True
        del self.unsettled[call]
        for lane in call.lanes:
            if rest := [other for other in self._tails.pop(lane, ()) if other is not call]:
                self._tails[lane] = rest
        if call.is_throttled:
            self._running_pure[call.tasks] -= 1
            waiting = self._waiting_pure[call.tasks]
            while waiting and self._running_pure[call.tasks] < _PURE_CALLS_AT_ONCE:
                self._make_ready(waiting.popleft())
        followers, call.followers = call.followers, []
        for follower in followers:
            follower.unsettled_predecessors -= 1
            if not follower.unsettled_predecessors:
                self._make_ready(follower)


type Job = Callable[[], Callable[[], None]]


class _Workers:
    """Threads that are kept for good. There are as many as calls were ever in flight at once."""

    def __init__(self) -> None:
        self.idle: list[tuple[threading.Lock, list[Job]]] = []

    def start(self, job: Job) -> None:
        try:
            wake, inbox = self.idle.pop()
        except IndexError:
            threading.Thread(target=self._work, args=([job],), name="tfcluster-call", daemon=True).start()
        else:
            inbox.append(job)
            wake.release()

    def _work(self, inbox: list[Job]) -> None:
        wake = threading.Lock()
        wake.acquire()
        while True:
            finish = inbox.pop()()
            # Idle before the caller wakes, so that its next call finds this thread and starts no other.
            self.idle.append((wake, inbox))
            finish()
            del finish
            wake.acquire()


_workers = _Workers()
os.register_at_fork(after_in_child=_workers.idle.clear)


def in_background(work: Callable[[], Any], what: str = "", task: str = "") -> Call:
    """Run `work` on a worker thread, outside any order. `what` and `task` name it if it times out."""
    call = Call(what, (TaskName(task),), work=lambda _: None)

    def perform() -> Callable[[], None]:
        try:
            result, error = work(), None
        except Exception as raised:
            result, error = None, raised
        return lambda: call.conclude(result, error)

    _workers.start(perform)
    return call
