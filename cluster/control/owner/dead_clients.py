"""Has tasks drop a dead client's context, and with it that client's tensors, locks and threads.

TensorFlow's own way is a keep-alive, which cannot tell a dead client from one that is idle or stopped.
"""

import contextlib
import time

from cluster.control.owner.state_store import StateStore
from cluster.network.channels import open_channel
from cluster.topology.definitions import private_container
from cluster.topology.state import State

_CLOSE_CONTEXT = "/tensorflow.eager.EagerService/CloseContext"
_CLEAR_CONTAINERS = "/tensorflow.WorkerService/CleanupAll"
# A task ignores the request unless it comes from a view of the cluster at least as new as its own.
_NEWEST_VIEW = 2**64 - 1
_ANSWER_SECONDS = 2.0
_RETRY_SECONDS = 0.5


def close_context(store: StateStore, context_id: int) -> None:
    """A task that is paused, or too busy to answer, is asked again until it obeys or dies."""
    import grpc

    from cluster import protos

    # One in each round. By the second the client's blocked ops have been cancelled, which would crash the task if
    # their queue had gone first.
    requests = [
        (_CLOSE_CONTEXT, protos.new("eager.CloseContextRequest", context_id=context_id, context_view_id=_NEWEST_VIEW)),
        (_CLEAR_CONTAINERS, protos.new("eager.CleanupAllRequest", container=[private_container(context_id)])),
    ]
    due = {task: list(requests) for task in store.state.tasks.values() if not task.is_program}
    while due and not store.state.stopped:
        for task, left in due.items():
            state = store.state
            if not state.is_alive(task.name, task.life):
                left.clear()
            elif state.tasks[task.name].state is State.RUNNING:
                method, request = left[0]
                with contextlib.suppress(grpc.RpcError), open_channel(task.address, for_bookkeeping=True) as channel:
                    channel.unary_unary(method)(request.SerializeToString(), timeout=_ANSWER_SECONDS)
                    del left[0]
        due = {task: left for task, left in due.items() if left}
        time.sleep(_RETRY_SECONDS)
