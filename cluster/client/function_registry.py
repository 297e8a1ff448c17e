"""Which functions a context, and each of its tasks, has been told about."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Sequence

from cluster.client.function_graph import FunctionGraph
from cluster.errors import Code
from cluster.native.context import Cancellation, Context
from cluster.native.handles import Handle
from cluster.native.library import NativeError
from cluster.topology.names import Device


class _Registration:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.informed_lives: set[int] = set()


class FunctionRegistry:
    """Its methods run on worker threads. A function leaves the context once its graph is dropped."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._current: weakref.WeakKeyDictionary[FunctionGraph, _Registration] = weakref.WeakKeyDictionary()
        self._all: set[_Registration] = set()

    def name_on(self, graph: FunctionGraph, device: Device, life: int | None) -> str:
        """The name under which the device's task knows the function. `life` is None for the client itself."""
        with self._lock:
            if not (registration := self._current.get(graph)):
                self._sweep()
                registration = _Registration()
                self._all.add(registration)
                for function in graph.renamed():
                    self._context.add_function(function.SerializeToString())
                    registration.names.append(function.signature.name)
                self._current[graph] = registration
        if life is not None and life not in registration.informed_lives:
            # Whatever breaks the stream will fail the call itself, or is over by then.
            with contextlib.suppress(NativeError):
                self._context.flush_stream(device.path)
            registration.informed_lives.add(life)
        return registration.names[-1]

    def call(
        self,
        graph: FunctionGraph,
        device: Device,
        life: int | None,
        inputs: Sequence[Handle],
        cancellation: Cancellation | None,
    ) -> list[Handle]:
        name = self.name_on(graph, device, life)
        try:
            return self._context.execute(name, device.path, inputs, (), len(graph.outputs), cancellation)
        except NativeError as error:
            if error.code is not Code.NOT_FOUND or f"'{name}'" not in str(error):
                raise
        # The task was cut off when it should have been told. It ran nothing, so this is no repeat.
        self._current.pop(graph, None)
        name = self.name_on(graph, device, life)
        return self._context.execute(name, device.path, inputs, (), len(graph.outputs), cancellation)

    def sweep(self) -> None:
        with self._lock:
            self._sweep()

    def clear(self) -> None:
        self._current.clear()
        self.sweep()

    def _sweep(self) -> None:
        if len(self._all) > len(self._current):
            for registration in self._all - set(self._current.values()):
                self._all.remove(registration)
                for name in registration.names:
                    self._context.remove_function(name)
