"""The calls of one client on one cluster: their deadlines, their checks and their errors."""

import contextlib
import copy
import functools
import logging
import math
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from cluster.client.calls.options import Options
from cluster.client.calls.scheduler import Call, Scheduler, in_background
from cluster.client.session import diagnosis
from cluster.client.transport import connection as connections
from cluster.client.transport.arrival import await_arrival
from cluster.client.transport.connection import Settings
from cluster.client.transport.route import Router
from cluster.client.transport.value import Value
from cluster.client.transport.view import ClusterView
from cluster.errors import CallError, Code, RemoteError
from cluster.forks import Runtime
from cluster.native.dtypes import Array
from cluster.native.library import NativeError
from cluster.topology.names import Device, TaskName
from cluster.topology.state import ClusterState, State

_logger = logging.getLogger(__name__)
MAX_PENDING_CALLS = 10_000
_MAX_UNSEEN_ERRORS = 1000
_DEATH_NOTICE_SECONDS = 0.5
_FAILURE_POLL_SECONDS = 0.005
_STALL_SECONDS = 0.5
_CANCEL_SECONDS = 0.8
_ARRIVAL_SECONDS = 0.25
_UPDATE_SECONDS = 10.0


class Session:
    def __init__(
        self, view: ClusterView, settings: Settings, scope: Collection[TaskName] | None, options: Options
    ) -> None:
        self.view = view
        self.options = options
        self.name = settings.name
        self.home = Device(self.name)
        self.life = secrets.randbits(63)
        self.is_closed = False
        self.scheduler = Scheduler(self._run, self._send_cancellation)
        # Errors of asynchronous calls that nobody has had yet, each with the lives on which it cost a write.
        self._unseen: dict[BaseException | None, set[int]] = {}
        self.connection = connections.acquire(settings, view)
        # Frees what is still registered on the tasks. It runs on a worker thread.
        self.before_leaving: Callable[[], None] = lambda: None
        try:
            self.connection.open(view, scope)
            connecting = in_background(self.connection.follow, "Connecting", self.name)
            # Tasks known to be paused or cut off are left out, so a short timeout would only punish a slow machine.
            connecting.wait(max(_UPDATE_SECONDS - (options.timeout or 0), 0))
            self._await(connecting, own=False)
            self.result(connecting)
        except BaseException:
            self.close()
            raise

    def submit(self, call: Call, *, wait: bool = False) -> None:
        """Start the call, and finish it too unless this thread is asynchronous and `wait` is not set."""
        Runtime.check()
        if self.is_closed:
            raise CallError(f"{self.name} is closed.", Code.FAILED_PRECONDITION, self.name)
        asynchronous = self.options.asynchronous and not wait
        if asynchronous and len(self.scheduler.unsettled) >= MAX_PENDING_CALLS and (oldest := self.scheduler.oldest()):
            self._await(oldest, own=False)
        self.scheduler.submit(call, asynchronous)
        if self.options.batch is not None:
            self.options.batch.append(call)
        if not asynchronous:
            self.result(call)

    def perform(self, call: Call) -> Any:
        self.submit(call, wait=True)
        return call.result

    def result(self, call: Call) -> Any:
        if not call.is_done:
            self._await(call, own=not call.is_asynchronous)
        if call.error:
            self._unseen.pop(call.error, None)
            raise copy.copy(call.error)
        return call.result

    def _await(self, call: Call, own: bool) -> None:
        """Running out of time ends the caller's `own` call. Earlier asynchronous work goes on, unless it blocks."""
        Runtime.check()
        try:
            if call.wait(self.options.time_left):
                return
        except KeyboardInterrupt:
            if own:
                self._give_up([call], Code.CANCELLED, "was interrupted")
            raise
        how = f"did not finish in {self.options.timeout:g} s"
        error = diagnosis.given_up(call, self.view.state(), self.name, Code.DEADLINE_EXCEEDED, how)
        blocked = [other for other in (call, *call.needs) if other.blocks and other.is_started]
        self._give_up([call, *blocked] if own else blocked, Code.DEADLINE_EXCEEDED, how)
        if not own and (call.error or not call.is_done):
            error.outcome_unknown = True
            raise error

    def _give_up(self, calls: Iterable[Call], code: Code, how: str, end_functions: bool = False) -> None:
        """A write under way stays ahead of later work, unless it is a function's and those are to be ended.

        A blocked call gets a moment for its cancellation to take effect. So an item that a dequeue takes meanwhile
        reaches its caller, and one that is enqueued afterwards is not taken.
        """
        state, blocked = self.view.state(), []
        for call in calls:
            make_error = functools.partial(diagnosis.given_up, call, state, self.name, code, how)
            if self.scheduler.interrupt(call, make_error):
                blocked.append((call, make_error))
            else:
                self.scheduler.abandon(call, make_error, fence=not (end_functions and call.cancellation))
        give_up = time.monotonic() + _CANCEL_SECONDS
        for call, make_error in blocked:
            call.wait(0 if state.trouble(call.tasks, self.name) else give_up - time.monotonic())
            self.scheduler.abandon(call, make_error, fence=True)

    def cancel(self, *calls: Call) -> None:
        Runtime.check()
        self._give_up(calls, Code.CANCELLED, "was cancelled", end_functions=True)

    def cancel_all(self) -> None:
        Runtime.check()
        # Latest first, or ending one call would start the next.
        self.cancel(*reversed(self.scheduler.snapshot()))

    def wait(self) -> None:
        Runtime.check()
        with self.options:
            for call in self.scheduler.snapshot():
                if call.is_asynchronous:
                    self._await(call, own=False)
        first, self._unseen = next(iter(self._unseen), None), {}
        if first:
            raise copy.copy(first)

    @property
    def has_loose_ends(self) -> bool:
        return bool(self._unseen) or any(call.is_asynchronous for call in self.scheduler.snapshot())

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Call]]:
        """The calls that this thread makes inside the block."""
        outer, self.options.batch = self.options.batch, list[Call]()
        try:
            yield self.options.batch
        finally:
            self.options.batch = outer

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Wait for the calls that this thread makes inside. The first to fail cancels the rest, and is raised."""
        with self.options, self.collecting() as calls:
            try:
                yield
                while unfinished := [call for call in calls if not call.is_done or call.error]:
                    for call in unfinished:
                        if call.error:
                            self.result(call)
                    left = self.options.time_left
                    if not unfinished[0].wait(_FAILURE_POLL_SECONDS) and left is not None and left < 0:
                        self._await(unfinished[0], own=True)
            finally:
                self._give_up([call for call in reversed(calls) if not call.is_done], Code.CANCELLED, "was cancelled")
                for call in calls:
                    self._unseen.pop(call.error, None)

    def settle(self) -> None:
        """Let asynchronous work that was written before a change to the cluster run before it, if it can."""
        pending = [call for call in self.scheduler.snapshot() if call.is_asynchronous]
        state = self.view.state() if pending else ClusterState()
        while pending := [call for call in pending if not call.is_done]:
            moving = [call for call in pending if call.is_started and not state.trouble(call.tasks, self.name)]
            if not moving and all(not call.is_done for call in pending):
                return
            if moving and not moving[0].wait(_STALL_SECONDS) and all(not call.is_done for call in pending):
                return
            time.sleep(len(pending) * 1e-5)

    def follow(self) -> None:
        """After a change to the cluster. If the update fails, the next call that needs it says why."""
        Runtime.check()
        if not self.is_closed and self.connection.is_behind(self.view.state()):
            patience = min((self.options.timeout or math.inf) + _STALL_SECONDS, _UPDATE_SECONDS)
            in_background(self.connection.follow).wait(patience)
        self._await_cancellations()

    def _await_cancellations(self) -> None:
        """A fault may have held them up. Until they arrive, a dequeue could take what another client enqueues."""
        give_up = time.monotonic() + _CANCEL_SECONDS
        for call in self.scheduler.snapshot():
            if call.interruption and not self.view.state().trouble(call.tasks, self.name):
                while not call.is_settled and time.monotonic() < give_up:
                    time.sleep(_FAILURE_POLL_SECONDS)

    def close(self, leave: bool = False) -> None:
        """`leave` is for servers that outlive this process's use of them. It costs an update, and so four threads."""
        if not (self.is_closed or Runtime.is_inherited):
            self.is_closed = True
            self.cancel_all()
            in_background(self.before_leaving).wait(_STALL_SECONDS)
            if leave:
                in_background(self.connection.leave).wait(_STALL_SECONDS)
            connections.release(self.connection)

    def check_known(self, task: TaskName) -> None:
        if task != self.name:
            state = self.view.state()
            if task not in state.tasks or not self.connection.knows(task):
                raise diagnosis.unknown_task(state, self.connection, task)

    def life_of(self, call: Call, task: TaskName) -> int:
        """The life in which `task` takes this call, or the error that says why it cannot. On a worker thread."""
        if task == self.name:
            return self.life
        if task not in call.lives:
            state = self.view.state()
            if task not in state.tasks or not self.connection.knows(task):
                raise diagnosis.unknown_task(state, self.connection, task)
            if state.tasks[task].state is State.DEAD or not self.connection.has_joined(state, task):
                raise diagnosis.unreachable(state, self.connection, task)
            call.lives[task] = state.tasks[task].life
        return call.lives[task]

    def take_preview(self, value: Value) -> Array | None:
        """The value that came with its op's answer, unless fetching it now might end otherwise. Sends nothing."""
        Runtime.check()
        courier = self.connection.couriers.get(value.life)
        if self.is_closed or not (courier and courier.has_preview(value.handle)):
            return None
        is_there = self.view.state().is_untouched(value.device.task, value.life)
        return courier.take_preview(value.handle) if is_there else None

    def is_quiet(self, value: Value) -> bool:
        """Whether fetching it now would meet no fault, wait for no other call, and raise no earlier call's error."""
        if self.is_closed or Runtime.is_inherited or self._unseen or self.scheduler.unsettled:
            return False
        state = self.view.state()
        return not state.faults and (value.life == self.life or state.is_untouched(value.device.task, value.life))

    def router(self, call: Call) -> Router:
        return Router(self.connection, self.view.state(), call.lives)

    def check_alive(self, call: Call, value: Value) -> None:
        """TensorFlow must never get a handle whose task is gone: it may crash, hang, or give an empty tensor."""
        task = value.device.task
        if call.lives.get(task) == value.life:
            return
        if task != self.name:
            state = self.view.state()
            if task not in state.tasks or state.tasks[task].life != value.life:
                raise diagnosis.stale_handle(state, task, value.life)
        if self.life_of(call, task) != value.life:
            raise diagnosis.stale_handle(self.view.state(), task, value.life)

    def _run(self, call: Call) -> Any:
        _logger.debug("%s: %s on %s", self.name, call.what, call.focus)
        try:
            for need in call.needs:
                if need.error:
                    raise need.error
            if self._unseen and call.touches and (call.reads or not call.is_asynchronous):
                self._raise_unseen_write_error(call)
            return self._attempt(call)
        except RemoteError as error:
            if call.is_asynchronous and not (call.is_done or call.interruption):
                written = self._lives_of(call.writes)
                if len(self._unseen) < _MAX_UNSEEN_ERRORS or (written and written not in list(self._unseen.values())):
                    self._unseen[error] = self._unseen.get(error, set()) | written
            raise

    def _lives_of(self, tasks: Collection[TaskName]) -> set[int]:
        current = self.view.state().tasks
        return {
            self.life if task == self.name else current[task].life
            for task in tasks
            if task in current or task == self.name
        }

    def _raise_unseen_write_error(self, call: Call) -> None:
        """A read must not pass for fresh when a write before it failed unnoticed."""
        touched = self._lives_of(call.touches)
        for error, written in list(self._unseen.items()):
            if error and written & touched:
                raise error

    def _attempt(self, call: Call) -> Any:
        work: Callable[[Call], Any] = call.work or (lambda _: None)
        connection, state = self.connection, self.view.state()
        if any(task in state.tasks and not connection.has_joined(state, task) for task in call.tasks):
            connection.follow()
        connection.gate.enter(call, call.blocks)
        try:
            return work(call)
        except NativeError as raised:
            error = raised.with_traceback(None)
        finally:
            connection.gate.leave(call)
        if call.interruption:
            await_arrival(connection, call.writes)
            raise call.interruption
        state = self.view.state()
        if not call.is_done and diagnosis.is_unexplained(call, error, state, self.name):
            state = self.view.await_change(state.version, _DEATH_NOTICE_SECONDS)
        raise diagnosis.failed(call, error, state, self.name)

    def _send_cancellation(self, call: Call) -> None:
        if call.blocks and not self._arrived_before_a_pause(call):
            # Probes show that a thread has taken the op, but on a busy machine that thread may then stall.
            time.sleep(max(0, call.sent_at + _ARRIVAL_SECONDS - time.monotonic()))
            await_arrival(self.connection, call.writes, call.sender_clock)
        if call.cancellation:
            call.cancellation.cancel()

    def _arrived_before_a_pause(self, call: Call) -> bool:
        """Then its cancellation can wait at the task, ahead of whatever others send after the resume."""
        tasks = [task for name, task in self.view.state().tasks.items() if name in call.writes]
        return bool(tasks) and all(
            task.state is State.PAUSED and task.paused_at > call.sent_at + _ARRIVAL_SECONDS for task in tasks
        )
