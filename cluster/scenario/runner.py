"""Runs a checked scenario, and records what happens in a history."""

import contextlib
import threading
import time
from collections.abc import Iterator

from cluster.client.calls.scheduler import Call, in_background
from cluster.client.values.node import Cover, node_of
from cluster.control.cluster import Cluster
from cluster.errors import ClusterError, Code, ProgramError, RemoteError, StartError
from cluster.events import Failure, History, ScenarioFinished, ScenarioStarted, StepFinished, StepStarted
from cluster.scenario.program_steps import Launch, Wait
from cluster.scenario.scenario import OK, PROGRAM_FAILED, Entry, Modifiers, Scenario
from cluster.scenario.stage import Stage
from cluster.scenario.step import DEFAULT_SECONDS, MismatchError, Name
from cluster.scenario.workload_steps import StopWorkload
from cluster.topology.names import known_group

_LOG_LINES = 30
_MAX_LOGS = 4
_STRIKE_SECONDS = 0.2


def run_scenario(
    scenario: Scenario,
    history: History,
    *,
    asynchronous: bool = False,
    cluster: Cluster | None = None,
    log_dir: str | None = None,
) -> bool:
    """Stops at the first step that fails. Raises StartError if the cluster cannot start."""
    entries = scenario.entries
    with performing(scenario, history, len(entries), asynchronous, cluster, log_dir) as performer:
        return all(map(performer.perform, entries)) and performer.finish(entries[-1].line if entries else 1)


@contextlib.contextmanager
def performing(
    scenario: Scenario,
    history: History,
    planned_steps: int,
    asynchronous: bool = False,
    cluster: Cluster | None = None,
    log_dir: str | None = None,
) -> Iterator[Performer]:
    entries, began, error = scenario.entries, time.time(), None
    stage = Stage(scenario.config, scenario.folder, asynchronous)
    stage.history = history
    # Without entries, any step may come.
    stage.needs_name = not entries or any(entry.step.needs_name for entry in entries)
    history.record(ScenarioStarted(file=scenario.file, steps=planned_steps))
    try:
        with stage.cleanup:
            stage.cluster = first = cluster or stage.new_cluster(scenario.config, log_dir)
            if cluster:
                stage.cleanup.callback(lambda: history.events.extend(e for e in cluster.events if e.time >= began))
                stage.cleanup.callback(_undo_faults, stage)
            # A launch that comes first starts the cluster itself, without servers that it would only replace.
            launches_first = bool(entries) and isinstance(entries[0].step, Launch)
            performer = Performer(stage, history)
            try:
                if not launches_first:
                    stage.cluster.start()
                    if not entries or any(entry.step.needs_client for entry in entries):
                        stage.connect()
                yield performer
                performer.await_overdue_steps()
            finally:
                if stage.tripwire:
                    stage.tripwire.release()
                if cluster:
                    performer.await_overdue_steps()
                else:
                    first.stop()
    except BaseException as raised:
        error = str(raised) if isinstance(raised, Exception) else "interrupted"
        raise
    finally:
        history.record(ScenarioFinished(error=error))


def _undo_faults(stage: Stage) -> None:
    with contextlib.ExitStack() as each:
        for faults in stage.faults.values():
            for fault in faults:
                each.callback(fault.undo)


class Performer:
    def __init__(self, stage: Stage, history: History) -> None:
        self.stage = stage
        self.result: str | None = None
        self.error: Exception | None = None
        self._history = history
        self._number = 0
        self._in_flight: dict[Call, int] = {}
        self._steps_under_way = 0
        self._is_ending = False
        self._step_ended = threading.Condition()

    def await_overdue_steps(self) -> None:
        """Or what they start or inject would outlast the scenario."""
        with self._step_ended:
            self._is_ending = True
            self._step_ended.wait_for(lambda: not self._steps_under_way, DEFAULT_SECONDS)

    def finish(self, line: int) -> bool:
        """Work that nobody has waited for must not fail unseen."""
        stops = [
            Entry(StopWorkload(Name(name)), Modifiers(), line, f"stop_workload {name}") for name in self.stage.workloads
        ]
        waited = all(map(self.perform, stops))
        for client in list(self.stage.clients.values()):
            if not (session := self.stage.session_of(client)).is_closed and session.has_loose_ends:
                self.stage.current_client = client
                waited = waited and self.perform(Entry(Wait(), Modifiers(), line, "wait (at the end)"))
        return waited and (not self.stage.unawaited_runs or self.perform(Entry(Wait(), Modifiers(), line, "wait")))

    def perform(self, entry: Entry) -> bool:
        self._number += 1
        self.stage.position = entry.path or ("steps", self._number - 1)
        self._history.record(StepStarted(number=self._number, summary=entry.summary))
        began, self.result, self.error = time.time(), None, None
        try:
            with self._letting_go(entry):
                self.result = self._run(entry) if entry.step.keeps_own_time else self._run_on_a_thread(entry)
        except (ClusterError, MismatchError) as error:
            if isinstance(error, StartError) and self._number == 1 and isinstance(entry.step, Launch):
                raise
            self.error = error
        seconds, tasks = time.time() - began, self._tasks(entry)
        failure = self._judge(entry, tasks)
        self._history.record(
            StepFinished(
                number=self._number,
                line=entry.line,
                verb=entry.step.verb(),
                summary=entry.summary,
                tasks=tasks,
                seconds=seconds,
                result="" if failure else f"raised {_outcome(self.error)}" if self.error else self.result or "",
                failure=failure,
            )
        )
        return failure is None

    @contextlib.contextmanager
    def _letting_go(self, entry: Entry) -> Iterator[None]:
        """Of programs that are held, once this step has struck. One that waits for them must not wait for ever."""
        tripwire = None if entry.step.takes_hold else self.stage.tripwire
        if tripwire:
            self.stage.tripwire = None
            if entry.step.keeps_own_time or entry.step.verb() == "pause":
                tripwire.release()
            else:
                self.stage.after(_STRIKE_SECONDS, tripwire.release)
        try:
            yield
        finally:
            if tripwire:
                tripwire.release()

    def _run_on_a_thread(self, entry: Entry) -> str | None:
        seconds, step = entry.modifiers.timeout or DEFAULT_SECONDS, in_background(lambda: self._run_counted(entry))
        if not step.wait(seconds):
            message = f"The {entry.step.verb()} did not finish in {seconds:g} s. It may yet take effect."
            raise RemoteError(message, Code.DEADLINE_EXCEEDED, outcome_unknown=True)
        result: str | None = step.outcome()
        return result

    def _run_counted(self, entry: Entry) -> str | None:
        """The step counts itself, since Ctrl-C can reach its starter before that has made a note of it."""
        with self._step_ended:
            if self._is_ending:
                return None
            self._steps_under_way += 1
        try:
            return self._run(entry)
        finally:
            with self._step_ended:
                self._steps_under_way -= 1
                self._step_ended.notify_all()

    def _run(self, entry: Entry) -> str | None:
        stage, modifiers = self.stage, entry.modifiers
        stage.timeout, stage.fault_seconds = modifiers.timeout, modifiers.lasts
        if not (client := stage.client if entry.step.needs_client else stage.current_client):
            return entry.step.run(stage)
        asynchronous = not modifiers.raises and (modifiers.background or stage.asynchronous)
        with (
            client.options(timeout=modifiers.timeout or ..., asynchronous=asynchronous),
            (session := stage.session_of(client)).options,
            session.collecting() as calls,
        ):
            result = entry.step.run(stage)
        self._in_flight |= {call: entry.line for call in calls if call.is_asynchronous}
        if not self._number % 256:
            # A finished call holds on to its results.
            self._in_flight = {call: line for call, line in self._in_flight.items() if call.error or not call.is_done}
        return result

    def _tasks(self, entry: Entry) -> tuple[str, ...]:
        step, tasks = entry.step, list[str](filter(None, [getattr(self.error, "task", None)]))
        for place in step.places().values():
            with contextlib.suppress(ClusterError):
                state = self.stage.cluster.state
                tasks += known_group(place, [*state.tasks, *state.removed, *state.clients])
        name = getattr(step, "name", None)
        value = self.stage.values.get(name[0] if isinstance(name, list) and name else str(name))
        if not tasks and isinstance(value, Cover):
            node = node_of(value, wants_resource=True)
            if not node.producer and node.task:
                tasks.append(node.task)
        return tuple(dict.fromkeys(tasks))

    def _judge(self, entry: Entry, tasks: tuple[str, ...]) -> Failure | None:
        error, allowed = self.error, [*map(str, entry.modifiers.raises)] or [OK]
        if isinstance(error, MismatchError):
            return Failure(reason=str(error), wanted=error.wanted, got=error.got, logs=self._logs(tasks))
        if _outcome(error) in allowed:
            return None
        reason = str(error) if error else "the step did not fail"
        for call, line in self._in_flight.items():
            if error and call.error and str(call.error) == reason:
                reason = f"The asynchronous step on line {line} failed. {reason}"
                break
        wanted = " or ".join(allowed) if entry.modifiers.raises else "no error"
        return Failure(
            reason=reason, wanted=wanted, got=_outcome(error) if error else "no error", logs=self._logs(tasks)
        )

    def _logs(self, tasks: tuple[str, ...]) -> dict[str, str]:
        cluster = self.stage.cluster
        tails = {task: cluster.logs(task, _LOG_LINES) for task in tasks[:_MAX_LOGS] if task in cluster.state.tasks}
        return {task: text for task, text in tails.items() if text}


def _outcome(error: Exception | None) -> str:
    if isinstance(error, RemoteError):
        return error.code
    return OK if error is None else PROGRAM_FAILED if isinstance(error, ProgramError) else "an error"
