"""One launch of a program on a cluster, watched until it ends."""

from __future__ import annotations

import pickle
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any

from cluster.control import logs
from cluster.control.owner.owner import Owner
from cluster.control.owner.supervisor import Life, Slot
from cluster.control.programs.blame import Setback, find_cause, looks_like_casualty
from cluster.control.programs.launch_plan import LaunchPlan, Restart
from cluster.control.programs.output import Output
from cluster.errors import ClusterError, ProgramError
from cluster.events import History, TaskEvent
from cluster.topology.fields import Duration

_POLL_SECONDS = 0.02
# How long a failure that looks like a casualty waits for its cause to show.
_CAUSE_SECONDS = 2.0
_TERMINATE_SECONDS = 2.0
_STACK_LINES = 200


class Run:
    """The first failure ends the run, or restarts it. `setbacks` lists the failures so far."""

    def __init__(self, owner: Owner, plan: LaunchPlan, history: History) -> None:
        self.setbacks: list[Setback] = []
        self._owner = owner
        self._plan = plan
        self._history = history
        self._error: ClusterError | None = None
        self._output_error: Exception | None = None
        self._returned: dict[str, bytes | None] = {}
        self._stopping = threading.Event()
        self._ended = threading.Event()
        self._reader = logs.LogReader()
        with owner.changing():
            self._dead_before = {slot.life for slot in self._slots() if slot.life.is_over}
            slots = [slot for slot in self._slots() if slot.name.job not in plan.serve]
            owner.end(slots)
            for slot in slots:
                slot.program = plan.program
                self._reader.skip_to_end(slot.life.task.log_files)
            self._reader.missing.clear()
            self._names = [slot.name for slot in slots]
            try:
                owner.revive(slots, "handed to a program")
            except BaseException:
                self._release_slots()
                raise
        self._began = time.monotonic()
        self._supervisor = threading.Thread(target=self._supervise, name="tfcluster-run", daemon=True)
        self._supervisor.start()
        self._printer = threading.Thread(target=self._print, args=(plan.output,), name="tfcluster-output", daemon=True)
        self._printer.start()

    @property
    def is_finished(self) -> bool:
        return self._ended.is_set()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """What each task's function returned (None for a script). Raises ProgramError if the run failed.

        Running out of time here leaves the program running.
        """
        if not self._ended.wait(timeout := timeout and Duration.parse(timeout)):
            raise ProgramError(f"the program is still running after {timeout:g} s")
        self._printer.join()
        if error := self._output_error or self._error:
            raise error
        return {task: value and pickle.loads(value) for task, value in self._returned.items()}

    def stop(self) -> None:
        """End the program: SIGTERM, then SIGKILL for it and all that it started."""
        self._stopping.set()
        self._ended.wait()
        self._printer.join(1)

    def _slots(self) -> list[Slot]:
        return list(self._owner.supervisor.slots.values())

    def _release_slots(self) -> None:
        for slot in self._slots():
            slot.program = None

    def _supervise(self) -> None:
        try:
            while True:
                version = self._owner.state().version
                # Under the lock, a task that a verb is restarting is never taken for one that failed.
                with self._owner.changing():
                    if self._is_done():
                        return
                self._owner.await_change(version, _POLL_SECONDS)
        except ClusterError as error:
            self._error = error
        finally:
            try:
                with self._owner.lock:
                    self._terminate([slot for slot in self._slots() if slot.program])
                    self._release_slots()
            finally:
                self._ended.set()

    def _is_done(self) -> bool:
        programs = [slot.life for slot in self._slots() if slot.program]
        if self._stopping.is_set():
            raise ProgramError("the program was stopped")
        if self._failed():
            self._recover()
            return False
        finished = [life for life in programs if life.task.exit_status == 0]
        if (finished or not programs) and all(life.is_over or life.is_serving for life in programs):
            self._returned = {life.task.name: life.returned for life in finished}
            # A program may well ignore a failed write.
            if full := next((path for life in finished for path in life.own_logs if logs.has_no_room(path)), None):
                raise ProgramError(f"The program finished, but output may be lost: no space is left for {full}.")
            return True
        if self._plan.timeout and time.monotonic() - self._began > self._plan.timeout:
            raise self._time_out([life for life in programs if not life.is_over])
        return False

    def _failed(self) -> list[Life]:
        """Killing a task that only serves is a fault for the program to survive, not a failure of it."""
        return [
            life
            for life in (slot.life for slot in self._slots())
            if life.failed_at
            and life not in self._dead_before
            and not (life.was_asked_to_end and (life.is_serving or not life.task.is_program))
        ]

    def _recover(self) -> None:
        self._owner.store.wait_for(lambda: not all(map(looks_like_casualty, self._failed())), _CAUSE_SECONDS)
        failed = self._failed()
        cause = find_cause(failed)
        may_restart = len(self.setbacks) < self._plan.max_restarts
        if may_restart and self._plan.restart is Restart.TASK:
            affected = [slot for slot in self._slots() if slot.life in failed]
        else:
            affected = [slot for slot in self._slots() if may_restart or slot.program]
        stopped = [slot.life for slot in affected if slot.life.task.is_program and not slot.life.is_over]
        self._terminate(affected)
        setback = Setback.of(cause, list(dict.fromkeys(failed + stopped)))
        self.setbacks.append(setback)
        if not may_restart:
            earlier = "".join(f"\nEarlier: {other}" for other in self.setbacks[:-1])
            words = f"\n\n{setback.last_words}" if setback.last_words else ""
            raise ProgramError(f"The program failed: {setback}.{earlier}{words}", setback.task)
        detail = f"{setback}; restart {len(self.setbacks)} of {self._plan.max_restarts}"
        self._history.note(TaskEvent(task=setback.task, change="blamed", detail=detail))
        self._owner.revive(affected, "restarted")

    def _terminate(self, slots: Sequence[Slot]) -> None:
        """A program that is failing is on its way out already, and gets to run its exit handlers."""
        lives = [slot.life for slot in slots]
        self._owner.supervisor.signal([life for life in lives if not life.failed_at], signal.SIGTERM, 0)
        self._owner.store.wait_for(lambda: all(life.is_over for life in lives), _TERMINATE_SECONDS)
        self._owner.end(slots)

    def _time_out(self, running: Sequence[Life]) -> ProgramError:
        # Python's fault handler prints every thread's stack on an abort, even while TensorFlow holds the GIL.
        self._owner.supervisor.signal(running, signal.SIGABRT, _TERMINATE_SECONDS)
        message = f"The program did not finish in {self._plan.timeout:g} s."
        for life in running:
            stack = logs.tail(life.own_logs[-1:], _STACK_LINES).rpartition("Fatal Python error: Aborted")[2]
            lines = stack.partition("\nExtension modules:")[0].strip().splitlines()
            own = ("cluster/hosts/", "<string>", "<frozen runpy>")
            shown = "\n".join(line for line in lines if not any(part in line for part in own))
            message += f"\n\n{life.task.name} was at:\n{shown}"
        return ProgramError(message, running[0].task.name if running else None)

    def _print(self, output: Output | None) -> None:
        try:
            while output:
                is_last_round = self.is_finished
                tasks = self._owner.state().tasks
                for name in self._names:
                    files = tasks[name].log_files if name in tasks else ()
                    for path, line in self._reader.new_lines(files, complete=is_last_round):
                        output(name, line, path.endswith(logs.STDOUT_SUFFIX))
                if is_last_round and (lost := self._reader.missing):
                    raise ProgramError(f"Some of the program's output is lost: {min(lost)} was removed.")
                if is_last_round:
                    return
                self._ended.wait(_POLL_SECONDS)
        except Exception as error:
            # Output that cannot be written ends the run, as a closed pipe ends any command.
            self._output_error = error
            self._stopping.set()
        finally:
            self._reader.close()
