"""Watches one launch in the owner's process, and decides when it restarts and when it ends."""

import collections
import os
import signal
import textwrap
import threading
import time
from collections.abc import Callable

from cluster.control import logs
from cluster.control.owner.owner import Owner
from cluster.control.owner.slot import Life, Serving
from cluster.control.owner.watching import stacks_of
from cluster.control.programs import blame
from cluster.control.programs.group import Group
from cluster.control.programs.launch_plan import LaunchPlan, Restart
from cluster.control.programs.servers import ServerWatch
from cluster.control.programs.stall import StallWatch, likely_cause
from cluster.control.programs.standing import Order, Standing
from cluster.errors import ClusterError, ProgramError
from cluster.events import History, Remark, TaskEvent
from cluster.topology.fields import signal_name
from cluster.topology.state import State

# Any change of a task wakes the run at once. This is for timers, and for signals, whose handlers can take no lock.
_POLL_SECONDS = 0.2
# How long a failure that looks like a casualty waits for its cause to show.
_CAUSE_SECONDS = 2.0
# An attempt this short has failed at once. From the second in a row, the wait before the next one doubles.
_AT_ONCE_SECONDS = 10.0
_FIRST_BACKOFF_SECONDS, _LAST_BACKOFF_SECONDS = 1.0, 30.0
# A signal may be on its way to every process, and is passed on only once the hosts can know that.
_SPREAD_SECONDS, _SLURM_SPREAD_SECONDS = 0.05, 0.5


class Overseer:
    """The first failure ends the launch, or restarts it. `tell` hears of each change, and must not wait."""

    def __init__(self, owner: Owner, plan: LaunchPlan, history: History, tell: Callable[[Standing], None]) -> None:
        self._owner = owner
        self._plan = plan
        self._roles = plan.roles
        self._history = history
        self._tell = tell
        self._standing = Standing()
        self._setbacks: list[blame.Setback] = []
        self._has_timed_out = False
        self._returned: dict[str, bytes | None] = {}
        # A signal handler adds to it, so it takes no lock.
        self._signals = collections.deque[int]()
        self._is_being_debugged = False
        self._group = Group(owner, plan, self._say, self._is_ending)
        self._servers = ServerWatch(owner.supervisor, self._say)
        self._stalls = StallWatch(plan.stall)
        self._last_stall = ""
        self._quick_failures = 0
        self._restart_at = 0.0
        with owner.changing():
            if owner.launch:
                raise ClusterError("a program is running on this cluster already; wait for it first")
            owner.calls.hand_over()
            # Lives whose end is no failure of this run, or has been dealt with.
            self._settled = {slot.life for slot in self._group.slots if slot.life.is_over}
            self._earlier_logs = {slot.name: len(slot.life.task.log_files) for slot in self._group.slots}
            self._group.form()
        self._began = time.monotonic()
        threading.Thread(target=self._supervise, name="tfcluster-run", daemon=True).start()

    def signal(self, number: int) -> None:
        self._signals.append(number)

    def obey(self, order: Order) -> None:
        if order in (Order.STOP, Order.KILL):
            self._group.is_hurried |= order is Order.KILL
            self._signals.append(signal.SIGTERM)
            self._owner.store.publish()
        else:
            self._is_being_debugged = order is Order.DEBUGGING

    def _say(self, text: str) -> None:
        self._history.note(Remark(text=text))

    def _take_stock(self) -> Standing:
        tasks = [life.task for life in self._lives() if self._group.is_users(life)]
        own_logs = {task.name: task.log_files[self._earlier_logs.get(task.name, 0) :] for task in tasks}
        # A task that was removed keeps its entry, for its last lines.
        return Standing({**self._standing.logs, **own_logs}, tuple(self._setbacks), self._has_timed_out)

    def _lives(self) -> list[Life]:
        return [slot.life for slot in self._group.slots]

    def _is_ending(self) -> bool:
        return signal.SIGTERM in self._signals.copy() or any(life.is_preempted for life in self._lives())

    def _supervise(self) -> None:
        error: Exception | None = None
        try:
            self._watch()
        except Exception as raised:
            error = raised
        try:
            with self._owner.lock:
                self._standing = self._take_stock()
                self._group.dissolve()
                self._owner.calls.hand_over()
        except ClusterError as raised:
            error = ProgramError(f"{error}\n\nAfter that, {raised}", getattr(error, "task", None)) if error else raised
        finally:
            self._tell(self._standing._replace(is_finished=True, returned=self._returned, error=error))

    def _watch(self) -> None:
        with self._owner.changing():
            if unused := self._owner.supervisor.gpus.describe_unused(self._roles):
                self._say(unused)
        while True:
            version = self._owner.state().version
            # Under the lock, a task that a verb is restarting is never taken for one that failed.
            with self._owner.changing():
                self._report()
                if self._is_done():
                    return
                self._report()
            self._owner.await_change(version, _POLL_SECONDS)

    def _report(self) -> None:
        if (standing := self._take_stock()) != self._standing:
            self._standing = standing
            self._tell(standing)

    def _is_done(self) -> bool:
        self._obey_signals()
        if self._has_finished():
            return True
        if self._plan.timeout and time.monotonic() - self._began > self._plan.timeout:
            raise self._time_out()
        self._notice_a_stall()
        return False

    def _has_finished(self) -> bool:
        if self._group.due:
            if time.monotonic() >= self._restart_at:
                self._group.regroup()
            return False
        self._report_sidecars()
        if self._failed():
            self._recover()
            return False
        working = [life for life in self._lives() if self._roles.does_work(life.task.name.job)]
        finished = [life for life in working if life.task.exit_status == 0]
        if (working and not finished) or not self._servers.all_only_serve([one for one in working if not one.is_over]):
            return False
        # One may have failed while the others were looked at.
        if self._failed():
            return False
        if idle := [life.task.name for life in working if not life.is_over and life.serving is Serving.PROBABLY]:
            self._say(f"stopping {', '.join(idle)}: idle beside a server, with all other work finished")
        self._returned = {life.task.name: life.returned for life in working if life.task.exit_status == 0}
        # A program may well ignore a failed write.
        if full := next((path for life in finished for path in life.own_logs if logs.has_no_room(path)), None):
            raise ProgramError(f"The program finished, but output may be lost: no space is left for {full}.")
        return True

    def _obey_signals(self) -> None:
        preempted = next((life for life in self._lives() if life.is_preempted), None)
        if (self._signals or preempted) and not self._group.is_hurried:
            time.sleep(_SLURM_SPREAD_SECONDS if "SLURM_JOB_ID" in os.environ else _SPREAD_SECONDS)
        if preempted:
            raise ProgramError(f"the program was stopped by SIGTERM on {preempted.site}")
        while self._signals:
            if (number := self._signals.popleft()) == signal.SIGTERM:
                raise ProgramError("the program was stopped")
            self._group.pass_on(number)
        unhandled = collections.defaultdict(list)
        for life in self._lives():
            while life.unhandled_signals and self._roles.does_work(life.task.name.job):
                unhandled[life.unhandled_signals.pop()].append(life.task.name)
        for number, tasks in unhandled.items():
            self._say(f"no handler for {signal_name(number)} in {', '.join(tasks)}, so it was not passed on there")

    def _report_sidecars(self) -> None:
        """Hours of training are worth more than a dashboard, so the run goes on."""
        for life in self._lives():
            if life.task.name.job in self._roles.sidecars and life.is_over and life not in self._settled:
                self._settled.add(life)
                if life.failed_at and not life.was_asked_to_end:
                    self._say(f"the side-car {life.task.name} {blame.describe_failure(life)}; the run goes on")

    def _failed(self) -> list[Life]:
        """Killing a task that only serves is a fault for the program to survive, not a failure of it."""
        return [
            life
            for life in self._lives()
            if life.failed_at
            and life not in self._settled
            and (job := life.task.name.job) not in self._roles.sidecars
            and not (life.was_asked_to_end and (life.serving or not self._roles.does_work(job)))
        ]

    def _circumstances(self, life: Life) -> blame.Circumstances:
        lives, name = {other.task.name: other for other in self._lives()}, life.task.name
        known = [*self._roles.peers(name, lives), *self._roles.data_tasks[:1]]
        faults = list(self._owner.state().faults.values())
        events = self._owner.events()[self._group.first_event :]
        return blame.Circumstances([lives[peer] for peer in known if peer != name], faults, events)

    def _recover(self) -> None:
        lasted = time.monotonic() - self._group.started_at
        self._owner.store.wait_for(lambda: not all(map(blame.looks_like_casualty, self._failed())), _CAUSE_SECONDS)
        failed = self._failed()
        first = blame.find_cause(failed)
        finding, was_killed = blame.explain(first, self._circumstances(first)), first.was_asked_to_end
        running = self._running()
        if not (may_restart := len(self._setbacks) < self._plan.max_restarts):
            self._group.stop([slot for slot in self._group.slots if slot.program])
        elif self._plan.restart is Restart.TASK:
            self._group.stop_for_restart([slot for slot in self._group.slots if slot.life in failed])
        else:
            self._group.stop_for_restart()
        stopped = [life for life in running if life.is_over]
        self._setbacks.append(setback := blame.Setback.of(first, list(dict.fromkeys(failed + stopped)), finding))
        if not may_restart:
            # The signal that killed it may have been for all.
            self._obey_signals()
            earlier = "".join(f"\nEarlier: {other}" for other in self._setbacks[:-1])
            words = f"\n\n{setback.last_words}" if setback.last_words else ""
            raise ProgramError(f"The program failed: {setback}.{earlier}{words}", setback.task)
        self._quick_failures = self._quick_failures + 1 if lasted < _AT_ONCE_SECONDS and not was_killed else 0
        self._restart_at = time.monotonic() + (delay := backoff_seconds(self._quick_failures))
        detail = f"{setback}; restart {len(self._setbacks)} of {self._plan.max_restarts}"
        self._history.note(
            TaskEvent(task=setback.task, change="blamed", detail=f"{detail} in {delay:g} s" if delay else detail)
        )

    def _watched(self) -> list[Life]:
        return [life for life in self._lives() if life.task.name.job not in self._roles.sidecars]

    def _notice_a_stall(self) -> None:
        is_excused = bool(self._group.due or self._is_being_debugged)
        if not self._stalls.has_just_stalled(self._watched(), is_excused):
            return
        # A program that sleeps between its steps stalls again and again at one place.
        if (view := self._where_tasks_are()) != self._last_stall:
            self._last_stall = view
            self._say(f"no progress for {self._plan.stall:g} s; the run goes on. {view}")

    def _where_tasks_are(self) -> str:
        stacks = stacks_of(self._watched())
        cause = likely_cause(stacks, self._finding())
        details = [textwrap.indent(str(group), "  ") for group in stacks if group.threads]
        return "\n".join(filter(None, [f"{stacks.headline}.", cause, *details]))

    def _running(self) -> list[Life]:
        return [life for life in self._lives() if not life.is_over and self._roles.does_work(life.task.name.job)]

    def _finding(self) -> blame.Finding | None:
        """Why the tasks that are still running may be waiting."""
        running = self._running()
        waiting = [life for life in running if not life.finished_at and life.task.state is State.RUNNING] or running
        return next(blame.findings(waiting[0].task.name, self._circumstances(waiting[0])), None) if waiting else None

    def _time_out(self) -> ProgramError:
        finding = self._finding()
        task = finding.task if finding else next((life.task.name for life in self._running()), None)
        cause = f", and {finding.task} {finding.what}" if finding else ""
        self._has_timed_out = True
        return ProgramError(
            f"The program did not finish in {self._plan.timeout:g} s{cause}.\n\n{self._where_tasks_are()}", task
        )


def backoff_seconds(quick_failures: int) -> float:
    if quick_failures < 2:
        return 0
    return min(_FIRST_BACKOFF_SECONDS * 2.0 ** min(quick_failures - 2, 16), _LAST_BACKOFF_SECONDS)
