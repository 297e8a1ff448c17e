"""Turns what went wrong with a call into one plain sentence that names the task and the cause."""

import re

from cluster.client.calls.scheduler import Call
from cluster.client.transport.connection import Connection
from cluster.errors import CallError, Code, RemoteError, unknown
from cluster.native.library import NativeError
from cluster.topology.names import TaskName, tasks_mentioned
from cluster.topology.state import ClusterState, State, TaskStatus

# With these the answer was lost, which says nothing of whether the work was done.
LOST_ANSWER = (Code.UNAVAILABLE, Code.ABORTED, Code.CANCELLED, Code.DEADLINE_EXCEEDED, Code.UNKNOWN)
_UNKNOWN_OUTCOME = " Its outcome is unknown: it may have taken effect, or may yet."
_INJECTED = re.compile(r"\[(?:graph pass|kernel construction|fail_rpc) on (\w+:\d+)")
_DECORATION = re.compile(r"\{\{function_node \S+\}\} ?|\[type\.googleapis\.com.*|^[A-Z_]{7,}: ")


def _with_log(message: str, task: TaskStatus | None) -> str:
    return f"{message}\nThe log of {task.name} ends:\n{task.log_tail}" if task and task.log_tail else message


def unknown_task(state: ClusterState, connection: Connection, task: TaskName) -> CallError:
    if task in state.removed:
        return CallError(f"{task} is an unknown device: it was removed from the cluster.", task=task)
    if task in state.tasks:
        return CallError(f"{task} is an unknown device to {connection.settings.name}, which left it out.", task=task)
    return CallError(unknown("task", task, [*state.tasks, connection.settings.name]), task=task)


def unreachable(state: ClusterState, connection: Connection, name: TaskName) -> RemoteError:
    """For a task that is in the cluster, but not in the client's context."""
    task, client = state.tasks[name], connection.settings.name
    if task.state is State.DEAD:
        return RemoteError(_with_log(f"{name} is dead: it {task.ending}.", task), Code.UNAVAILABLE, name)
    if task.is_program:
        return RemoteError(f"{name} runs a program, and takes no work from clients.", Code.FAILED_PRECONDITION, name)
    reason = connection.blocker(state) or state.update_obstacle(client, name) or "the cluster is changing"
    return RemoteError(f"{client} cannot take in {name} while {reason}.", Code.UNAVAILABLE, name)


def stale_handle(state: ClusterState, task: TaskName, life: int) -> RemoteError:
    reason = f"{task} was {state.superseded[life].fate}" if life in state.superseded else "the client left its cluster"
    return RemoteError(f"This value lived on {task}, and was lost when {reason}.", Code.FAILED_PRECONDITION, task)


def given_up(call: Call, state: ClusterState, client: TaskName, code: Code, how: str) -> RemoteError:
    """For a call that timed out or was cancelled. What it was waiting behind counts as part of it."""
    involved: dict[TaskName, None] = {}
    waiting, seen = [call], {call}
    while waiting:
        involved |= dict.fromkeys((current := waiting.pop()).tasks)
        waiting += [need for need in current.needs if not need.is_done and need not in seen]
        seen.update(waiting[-len(current.needs) :])
    trouble = state.trouble(involved, client)
    remote = [task for task in involved if task != client]
    faults = [fault for fault in state.faults.values() if set(remote) & set(fault.tasks)]
    suspects = [task for fault in faults for task in fault.tasks if task in remote]
    candidates = (name for name in (*suspects, call.focus, *remote) if name != client)
    task = trouble[0] if trouble else next(candidates, client)
    message = f"{call.what} on {call.tasks[0]} {how}" + (f", because {trouble[1]}." if trouble else ".")
    if faults and not trouble:
        message += f" In force: {'; '.join(map(str, faults))}."
    return RemoteError(message + _UNKNOWN_OUTCOME * call.is_committed, code, task, call.is_committed)


def is_unexplained(call: Call, error: NativeError, state: ClusterState, client: TaskName) -> bool:
    """True if a task may have died, and the news is still on its way."""
    return (
        error.code is Code.UNAVAILABLE
        and not (state.trouble(call.tasks, client) or _ended_during(call, state) or state.stopped)
        and not _INJECTED.search(str(error))
        # A transfer that was made to fail may be reported without its message.
        and not any(state.may_fail(task, "RecvTensor") for task in (client, *call.tasks))
    )


def _ended_during(call: Call, state: ClusterState) -> tuple[TaskName, str] | None:
    for task, life in call.lives.items():
        if life in state.superseded:
            return task, f"{task} was {state.superseded[life].fate} during the call"
    return None


def failed(call: Call, error: NativeError, state: ClusterState, client: TaskName) -> RemoteError:
    text, code = str(error), error.code
    injected = _INJECTED.search(text)
    trouble = _ended_during(call, state)
    if not trouble and not injected and code in LOST_ANSWER:
        trouble = state.trouble(call.tasks, client)
    if trouble:
        (task, cause), code = trouble, Code.UNAVAILABLE
    else:
        targets = tasks_mentioned(" ".join(re.findall(r"from remote target (\S+)", text)))
        task = TaskName(injected[1]) if injected else next(iter(targets), call.focus)
        lines = [_DECORATION.sub("", line).strip() for line in text.splitlines()]
        cause = next((line for line in lines if line and not re.match(r"\d+ root error", line)), code)
        cause = f"{code}, {cause[:300].rstrip('.')}"
    # A function that fails halfway keeps the writes that came before.
    may_be_partial = bool(call.writes) and call.cancellation is not None
    is_unknown = call.is_committed and ((code in LOST_ANSWER and not injected) or may_be_partial)
    message = f"{call.what} failed on {task}: {cause}.{_UNKNOWN_OUTCOME * is_unknown}\n{text}"
    return RemoteError(_with_log(message, state.tasks.get(task)), code, task, is_unknown)
