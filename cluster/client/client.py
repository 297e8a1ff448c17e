"""The client: runs work on the tasks of a cluster."""

from __future__ import annotations

import contextlib
import threading
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, Protocol, Self

from cluster.client.arguments import Literal, bind_call, flatten, place
from cluster.client.calls.scheduler import Call, in_background
from cluster.client.engines.eager import Eager
from cluster.client.engines.trace import Trace
from cluster.client.engines.variable_creation import create_variable
from cluster.client.function import Function, LoadedFunction, TracedFunction, as_result
from cluster.client.functions.loading import load_graph
from cluster.client.parallel import ParallelDevice
from cluster.client.session.session import Options, Session
from cluster.client.tensor import Tensor
from cluster.client.transport.connection import Settings
from cluster.client.transport.view import ClusterView
from cluster.client.variable import Variable
from cluster.errors import CallError, Code, ConfigError, RemoteError
from cluster.forks import Runtime
from cluster.native.dtypes import DType, to_array
from cluster.native.ops import IN_PLACE_OPS, bind, makes_named_resource
from cluster.topology.definitions import private_container
from cluster.topology.fields import Duration
from cluster.topology.names import Device, TaskName, known_group
from cluster.topology.state import State


class Joinable(Protocol):
    def view(self) -> ClusterView:
        """Starts the cluster if need be."""

    def enrol(self, session: Session) -> None:
        """Have the session follow the cluster's changes, and close with it."""


class ThreadTrace(threading.local):
    trace: Trace | None = None


def _seconds(timeout: object) -> float | None:
    if timeout is not None and not (timeout := Duration.parse(timeout)):
        raise ConfigError("a timeout is longer than 0 s, or None for no limit")
    return timeout


class Client:
    """Made by `Cluster.connect`. It follows changes to the cluster, and is safe to share between threads.

    A call that fails raises RemoteError. One whose arguments cannot work raises CallError, which is both a
    RemoteError and a ConfigError.
    """

    def __init__(
        self,
        cluster: Joinable,
        *,
        timeout: float | None,
        asynchronous: bool,
        name: object,
        tasks: object,
        explicit_placement: bool,
        device_filters: Mapping[str, Sequence[str]],
    ) -> None:
        self._options = Options(_seconds(timeout), asynchronous)
        self._tracing = ThreadTrace()
        self._functions: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()
        self._wanted_name = None if name is None else TaskName.parse(name)
        self._explicit_placement = explicit_placement
        self._eager = self._join(cluster, tasks, device_filters)

    def _join(self, cluster: Joinable, tasks: object, device_filters: Mapping[str, Sequence[str]]) -> Eager:
        view = cluster.view()
        known: Collection[TaskName] = view.state().tasks
        scope = None if tasks is None else known_group(tasks, known)
        filters = tuple(
            (who if known_group(who, known)[0].job == who else TaskName.parse(who), _filter_paths(visible, known))
            for who, visible in device_filters.items()
        )
        settings = Settings(view.admit_client(self._wanted_name), self._explicit_placement, filters)
        session = Session(view, settings, scope, self._options)
        cluster.enrol(session)
        return Eager(self, session)

    @property
    def name(self) -> TaskName:
        return self._eager.session.name

    @property
    def session(self) -> Session:
        return self._eager.session

    @property
    def engine(self) -> Eager | Trace:
        """What ops go to on this thread."""
        return self._tracing.trace or self._eager

    @property
    def one_call(self) -> Options:
        """A context in which all waits share one timeout."""
        return self._options

    @property
    def devices(self) -> list[str]:
        """The full name of each device that TensorFlow's context knows."""
        self.session.follow()
        return sorted(self.session.connection.incarnations)

    @property
    def functions(self) -> list[Function]:
        return [function for function in self._functions.values() if not function.is_removed]

    def tensor(self, value: Any, task: object = None, dtype: Any = None) -> Tensor:
        """Put a Python value, an array or a DLPack producer on a task, by default on the client."""
        device = None if task is None else Device.parse(task)
        if isinstance(value, Tensor | Variable) and dtype is None:
            with self.one_call:
                tensor = value.read() if isinstance(value, Variable) else value
                return tensor.to(task) if device else tensor
        return self.engine.constant(Literal(*to_array(value, dtype and DType.parse(dtype))), device)

    def variable(self, value: Any, task: object = None, dtype: Any = None, shared_name: str | None = None) -> Variable:
        """A variable that is initialised when this returns.

        All clients that use one `shared_name` on a task get one variable: the first sets its value. With None for
        the value, it must exist already.
        """
        if self._tracing.trace:
            raise CallError("make a variable outside the function, then pass it in or close over it")
        device = self.session.home if task is None else Device.parse(task)
        wanted = None if dtype is None else DType.parse(dtype)
        if value is None and not shared_name:
            raise CallError("a variable needs a value, or the shared_name of one that exists")
        if isinstance(value, Tensor | Variable):
            initial: Tensor | Literal | None = self.tensor(value, dtype=dtype)
        else:
            initial = None if value is None else Literal(*to_array(value, wanted))
        element_type = (wanted or DType.float32) if initial is None else initial.element_type
        return Variable(self, *create_variable(self._eager, initial, element_type, device, shared_name))

    def op(
        self,
        op_type: str,
        /,
        *inputs: Any,
        task: object = None,
        attrs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        """Run any registered op. Returns a tensor, a tuple or None, as the op has one, several or no outputs.

        Without `task` it runs where its first remote input lives. `name` names its node in a traced function.
        """
        device = None if task is None else Device.parse(task)
        with self.one_call:
            if attrs:
                attrs = {key: self._resolve_functions(value, device, inputs) for key, value in attrs.items()}
            if makes_named_resource(op_type) and not (attrs and attrs.get("shared_name")):
                attrs = {**(attrs or {}), **self._private_name()}
            op, operands = bind_call(op_type, inputs, attrs)
            if op_type in IN_PLACE_OPS:
                device = place(op, flatten(operands), device, self.name)
                copy = self.engine.apply(bind("DeepCopy", op.inputs[:1]), operands[:1], device, None)
                operands = [*copy, *operands[1:]]
            return as_result(self.engine.apply(op, operands, device, name))

    def _private_name(self) -> dict[str, str]:
        """A resource with no name belongs to its kernel, which equal ops share and each cluster update deletes."""
        return {"container": private_container(self.session.connection.context.id), "shared_name": uuid.uuid4().hex}

    def _resolve_functions(self, value: Any, device: Device | None, inputs: Sequence[Any]) -> Any:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Function):
            return [self._resolve_functions(item, device, inputs) for item in value]
        if not isinstance(value, Function):
            return value
        if not isinstance(value, LoadedFunction):
            raise CallError(f"as an attribute, pass {value.name}.concrete(...), which fixes its argument types")
        if trace := self._tracing.trace:
            return trace.refer_to(value.graph)
        homes = [item.placement for item in inputs if isinstance(item, Tensor)]
        session = self.session
        where = device or next((home for home in homes if home and home.task != self.name), session.home)

        def register(call: Call) -> str:
            session.life_of(call, where.task)
            session.functions.pinned.add(value.graph)
            return session.functions.name_on(value.graph, where, call.lives.get(where.task))

        return session.perform(Call(f"Registering {value.name}", (where.task,), register))

    def function(self, body: Callable[..., Any] | None = None, /, attributes: Mapping[str, Any] | None = None) -> Any:
        """A decorator: the ops that `body` runs, each with its task, become one FunctionDef."""
        if body is None:
            return lambda body: self.function(body, attributes)
        return self._remember(TracedFunction(self, body, attributes or {}))

    def load_function(self, source: Any) -> Function:
        """From a FunctionDef (a proto, bytes, text or a file), or a concrete `tf.function` with all that it calls."""
        return self._remember(LoadedFunction(self, *load_graph(source)))

    def _remember(self, function: Function) -> Function:
        self._functions[id(function)] = function
        return function

    def sweep_functions(self) -> None:
        Runtime.check()
        in_background(self.session.functions.sweep).wait(self._options.timeout)

    def pack(self, parts: Sequence[Any]) -> Any:
        """One handle for a tensor, or a variable, on each of several tasks."""
        if parts and all(isinstance(part, Variable) and part.spec == parts[0].spec for part in parts):
            return Variable(self, self._pack([part.handle for part in parts]), parts[0].spec)
        if not parts or not all(isinstance(part, Tensor) for part in parts):
            raise CallError("pack takes tensors, or variables of one shape and type")
        return self._pack(parts)

    def _pack(self, parts: Sequence[Tensor]) -> Tensor:
        return self._eager.pack(parts)

    def parallel(self, tasks: object) -> ParallelDevice:
        """A device that runs each op on all of `tasks` (a list, or a job's name) at once."""
        return ParallelDevice(self, known_group(tasks, [*self.session.view.state().tasks, self.name]))

    def is_alive(self, task: object) -> bool:
        """Whether the task answers this client now."""
        name, session = TaskName.parse(task), self.session
        session.check_known(name)

        def ask(call: Call) -> bool:
            session.life_of(call, name)
            return session.connection.context.is_alive(name.path)

        if name != self.name and session.view.state().tasks[name].state is not State.RUNNING:
            return False
        try:
            return bool(session.perform(Call("Probing", (name,), ask)))
        except RemoteError as error:
            if error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED):
                return False
            raise

    def wait(self) -> None:
        """Wait for all asynchronous work. Raises the first error that nobody has seen, and forgets the rest."""
        self.session.wait()

    def cancel(self) -> None:
        """Cancel every call that has not finished, whichever thread made it. Each raises CANCELLED."""
        self.session.cancel_all()

    @contextlib.contextmanager
    def options(
        self, *, timeout: float | EllipsisType | None = ..., asynchronous: bool | None = None
    ) -> Iterator[None]:
        """Other settings for the calls that this thread makes inside the block."""
        options = self._options
        before = options.timeout, options.asynchronous
        options.timeout = before[0] if timeout is ... else _seconds(timeout)
        options.asynchronous = before[1] if asynchronous is None else asynchronous
        try:
            yield
        finally:
            options.timeout, options.asynchronous = before

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Run the calls in the block at once, and wait for them. The first to fail cancels the rest."""
        with self.options(asynchronous=True), self.session.all_or_nothing():
            yield

    @contextlib.contextmanager
    def tracing(self, trace: Trace) -> Iterator[None]:
        outer, self._tracing.trace = self._tracing.trace, trace
        try:
            yield
        finally:
            self._tracing.trace = outer

    def switch(self, cluster: Joinable, name: object = None) -> None:
        """Move to another cluster. Functions come along; tensors and variables are lost."""
        Runtime.check()
        self.close()
        self._wanted_name = self._wanted_name if name is None else TaskName.parse(name)
        self._eager = self._join(cluster, None, {})

    def close(self) -> None:
        """Finish asynchronous work, then let go of the cluster. Stopping a cluster closes its clients."""
        try:
            if not (self.session.is_closed or Runtime.is_inherited):
                self.wait()
        finally:
            self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close() if error_type is None else self.session.close()

    def __repr__(self) -> str:
        return f"<Client {self.name}{' closed' * self.session.is_closed}>"


def _filter_paths(visible: Sequence[str], known: Collection[TaskName]) -> tuple[str, ...]:
    paths = []
    for entry in [visible] if isinstance(visible, str) else visible:
        entry = entry.removeprefix("/job:") if entry.count("/") == 1 and entry.startswith("/job:") else entry
        task = known_group(entry, known)[0]
        paths.append(f"/job:{entry}" if task.job == entry else task.path)
    return tuple(paths)
