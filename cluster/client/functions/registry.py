"""Which functions a context, and each of its tasks, has been told about."""

import contextlib
import threading
import weakref
from collections.abc import Sequence

from cluster.client.calls.scheduler import in_background
from cluster.client.functions.graph import FunctionGraph
from cluster.client.transport.update_gate import UpdateGate
from cluster.client.transport.view import ClusterView
from cluster.errors import Code
from cluster.native.context import Cancellation, Context
from cluster.native.handles import Handle
from cluster.native.library import NativeError
from cluster.topology.names import Device, TaskName

# The names of a function and of those that it calls, its own last.
type Names = tuple[str, ...]
_LIFE_CHECK_SECONDS = 0.05


class FunctionRegistry:
    """Its methods run on worker threads. A function leaves the context once its graph is dropped.

    TensorFlow streams a new function to every task, and says nothing if one misses it. So a function is registered
    anew for each task that calls it, and that task's stream is confirmed. Other tasks get their parts with the call.
    """

    def __init__(self, context: Context, gate: UpdateGate, view: ClusterView) -> None:
        self._context = context
        self._view = view
        self._gate = gate
        self._lock = threading.Lock()
        self._current: weakref.WeakKeyDictionary[FunctionGraph, dict[TaskName, tuple[int | None, Names]]]
        self._current = weakref.WeakKeyDictionary()
        self._registered: set[Names] = set()
        # Functions that are attributes of ops, which may call them at any later time.
        self.pinned: set[FunctionGraph] = set()
        self._under_way = 0
        self._sweep_at = 0

    def name_on(self, graph: FunctionGraph, device: Device, life: int | None) -> str:
        """The name under which the device's task knows the function. `life` is None for the client itself."""
        known = self._current.get(graph, {}).get(device.task)
        if known and known[0] == life:
            return known[1][-1]
        with self._lock:
            if len(self._registered) >= self._sweep_at:
                self._sweep()
            self._under_way += 1
        try:
            names = self._register(graph, device, life)
            with self._lock:
                by_task = self._current.setdefault(graph, {})
                # If another thread got there first, its name may be in use already.
                if device.task not in by_task or by_task[device.task][0] != life:
                    by_task[device.task] = (life, names)
                return by_task[device.task][1][-1]
        finally:
            with self._lock:
                self._under_way -= 1

    def _register(self, graph: FunctionGraph, device: Device, life: int | None) -> Names:
        if life is not None:
            # A stream that broke while idle loses its next message.
            with contextlib.suppress(NativeError):
                self._flush_stream(device, life)
        functions = graph.renamed(device.task)
        names = tuple(function.signature.name for function in functions)
        self._registered.add(names)
        for function in functions:
            self._context.add_function(function.SerializeToString())
        if life is not None:
            self._flush_stream(device, life)
        return names

    def _flush_stream(self, device: Device, life: int) -> None:
        """A new stream waits for its task without limit, and cannot be cancelled."""
        flush = in_background(lambda: self._context.flush_stream(device.path))
        while not flush.wait(_LIFE_CHECK_SECONDS):
            if not self._view.state().is_alive(device.task, life):
                raise NativeError(Code.UNAVAILABLE, f"{device.task} does not answer")
        flush.outcome()

    def call(
        self,
        graph: FunctionGraph,
        name: str,
        device: Device,
        inputs: Sequence[Handle],
        cancellation: Cancellation | None,
    ) -> list[Handle]:
        try:
            return self._context.execute(name, device.path, inputs, (), len(graph.outputs), cancellation)
        except NativeError as error:
            if error.code is Code.NOT_FOUND and name in str(error):
                self._current.get(graph, {}).pop(device.task, None)
            if graph.fault and error.code is Code.CANCELLED and graph.fault.mark not in str(error):
                # TensorFlow can take ABORTED or CANCELLED for a consequence, and report only the parts it cancelled.
                raise NativeError(graph.fault.code, f"{graph.fault.message} {graph.fault.mark}]\n{error}") from None
            raise

    def sweep(self, everything: bool = False) -> None:
        with self._gate.passing(), self._lock:
            if everything:
                self._current.clear()
            self._sweep()

    def _sweep(self) -> None:
        # A removal that fails takes the messages behind it down too.
        if self._under_way:
            return
        in_use = {names for by_task in self._current.values() for _, names in by_task.values()}
        for names in self._registered - in_use:
            self._registered.remove(names)
            for name in names:
                with contextlib.suppress(NativeError):
                    self._context.remove_function(name)
        self._sweep_at = 2 * len(self._registered)
