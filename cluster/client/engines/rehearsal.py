"""A client with no cluster. It works out the types and shapes of what it is asked to do, and runs nothing."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from cluster.client.client import Client, ThreadTrace
from cluster.client.engines.trace import Symbol, Trace
from cluster.client.parallel import ParallelDevice
from cluster.client.session.session import Options
from cluster.client.tensor import Tensor
from cluster.client.variable import Variable
from cluster.native.dtypes import DType
from cluster.native.shapes import Spec
from cluster.topology.names import Device, TaskName, known_group


class Rehearsal(Client):
    def __init__(self, name: TaskName, tasks: Callable[[], Collection[TaskName]]) -> None:
        self._name = name
        self._tasks = tasks
        self._options = Options(None, False)
        self._functions = weakref.WeakValueDictionary()
        self._tracing = ThreadTrace()
        self._tracing.trace = self._trace = Trace("rehearsal", self, name)

    @property
    def name(self) -> TaskName:
        return self._name

    def variable(self, value: Any, task: object = None, dtype: Any = None, shared_name: str | None = None) -> Variable:
        spec = Spec(DType.parse(dtype or "float32"), None) if value is None else self.tensor(value, None, dtype).spec
        handle = Symbol(self._trace, "variable", Spec(DType.resource, ()), Device.parse(task or self._name))
        return Variable(self, handle, spec._replace(constant=None))

    def _private_name(self) -> dict[str, str]:
        return {}

    def _pack(self, parts: Sequence[Tensor]) -> Tensor:
        return Symbol(self._trace, "packed", parts[0].spec, Device(self._name), tuple(parts))

    def parallel(self, tasks: object) -> ParallelDevice:
        return ParallelDevice(self, known_group(tasks, self._tasks()))

    def sweep_functions(self) -> None:
        pass

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        yield
