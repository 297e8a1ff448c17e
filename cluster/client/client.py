"""The client: runs work on the tasks of a cluster."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Protocol, Self, overload

from cluster.client.calls.options import Options
from cluster.client.calls.scheduler import Call
from cluster.client.engines.dispatcher import Dispatcher
from cluster.client.engines.eager import Eager
from cluster.client.engines.rehearsal import Rehearsal
from cluster.client.function import Function, LoadedFunction, TracedFunction, graph_of
from cluster.client.functions.loading import load_graph
from cluster.client.parallel import ParallelDevice
from cluster.client.session.session import Session
from cluster.client.tensor import Tensor
from cluster.client.transport.connection import Settings
from cluster.client.transport.view import ClusterView
from cluster.client.values.arguments import Literal, Operand
from cluster.client.values.node import node_of
from cluster.client.variable import Variable, spec_of
from cluster.errors import CallError, Code, ConfigError, RemoteError
from cluster.forks import Runtime
from cluster.native.dtypes import DType, to_array
from cluster.topology.fields import Duration
from cluster.topology.names import Device, TaskLike, TaskName, TasksLike, known_group
from cluster.topology.state import State


class Joinable(Protocol):
    def _admit(self, open_session: Callable[[ClusterView], Session]) -> Session:
        """Start the cluster if need be. The session follows its changes, and closes with it."""


def _seconds(timeout: object) -> float | None:
    if timeout is not None and not (timeout := Duration.parse(timeout)):
        raise ConfigError("a timeout is longer than 0 s, or None for no limit")
    return timeout


class _Wishes(NamedTuple):
    """What a client asks of every cluster that it joins."""

    name: TaskName | None = None
    explicit_placement: bool = False


class Client:
    """Made by `Cluster.connect`. It follows changes to the cluster, and is safe to share between threads.

        x = client.tensor([3.0, 1.0], "worker:0")
        v = client.variable([0.0, 0.0], "ps:0")
        v.assign_add(x * 2)
        assert client.op("Sum", v, 0).numpy() == 8

    A call that fails raises RemoteError. One whose arguments cannot work raises CallError, which is both a
    RemoteError and a ConfigError.
    """

    def __init__(self, dispatcher: Dispatcher, wishes: _Wishes) -> None:
        self._dispatcher = dispatcher
        self._wishes = wishes
        self._functions: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()

    @property
    def name(self) -> TaskName:
        """Its name as a task of the cluster, such as "client:0"."""
        return self._dispatcher.base.name

    @property
    def _session(self) -> Session:
        assert isinstance(self._dispatcher.base, Eager)
        return self._dispatcher.base.session

    @property
    def devices(self) -> list[str]:
        """The full name of each device that TensorFlow's context knows."""
        self._session.follow()
        return sorted(self._session.connection.incarnations)

    @property
    def functions(self) -> list[Function]:
        """Those of its functions that are still held, and not removed."""
        return [function for function in self._functions.values() if not function.is_removed]

    def tensor(self, value: Any, task: TaskLike | None = None, dtype: Any = None) -> Tensor:
        """Put a Python value, an array or a DLPack producer on a task, by default on the client."""
        device = None if task is None else Device.parse(task)
        if isinstance(value, Tensor | Variable) and dtype is None:
            with self._dispatcher.options:
                tensor = value.read() if isinstance(value, Variable) else value
                return tensor.to(task) if task else tensor
        literal = Literal(*to_array(value, dtype and DType.parse(dtype)))
        return Tensor(self._dispatcher, self._dispatcher.engine.constant(literal, device))

    def variable(
        self, value: Any, task: TaskLike | None = None, dtype: Any = None, shared_name: str | None = None
    ) -> Variable:
        """A variable that is initialised when this returns.

        All clients that use one `shared_name` on a task get one variable: the first sets its value. With None for
        the value, it must exist already.
        """
        device = Device(self.name) if task is None else Device.parse(task)
        wanted = None if dtype is None else DType.parse(dtype)
        if value is None and not shared_name:
            raise CallError("a variable needs a value, or the shared_name of one that exists")
        if isinstance(value, Tensor | Variable):
            initial: Operand | None = node_of(self.tensor(value, dtype=dtype))
        else:
            initial = None if value is None else Literal(*to_array(value, wanted))
        element_type = (wanted or DType.float32) if initial is None else initial.element_type
        return Variable(self._dispatcher, *self._dispatcher.engine.variable(initial, element_type, device, shared_name))

    def op(
        self,
        op_type: str,
        /,
        *inputs: Any,
        task: TaskLike | None = None,
        attrs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Tensor | Any:
        """Run any registered op. Returns a tensor, a tuple or None, as the op has one, several or no outputs.

        Without `task` it runs where its first remote input lives. `name` names its node in a traced function.

            values, indices = client.op("TopKV2", [3.0, 1.0, 2.0], 2, task="worker:1")
            assert indices.numpy().tolist() == [0, 2]
        """
        device = None if task is None else Device.parse(task)
        # Nodes let the usual call, which has only tensors, skip all conversion.
        nodes = [node_of(item) if isinstance(item, Tensor) else item for item in inputs]
        with self._dispatcher.options:
            if attrs:
                attrs = {key: self._resolve_functions(value, device, inputs) for key, value in attrs.items()}
            outputs = [
                Tensor(self._dispatcher, node) for node in self._dispatcher.op(op_type, nodes, device, attrs, name)
            ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _resolve_functions(self, value: Any, device: Device | None, inputs: Sequence[Any]) -> Any:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Function):
            return [self._resolve_functions(item, device, inputs) for item in value]
        if not isinstance(value, Function):
            return value
        homes = [node_of(item).placement for item in inputs if isinstance(item, Tensor)]
        where = device or next((home for home in homes if home and home.task != self.name), Device(self.name))
        return self._dispatcher.engine.refer_to(graph_of(value), where)

    @overload
    def function(self, body: Callable[..., Any], /, attributes: Mapping[str, Any] | None = None) -> Function: ...

    @overload
    def function(
        self, /, *, attributes: Mapping[str, Any] | None = None
    ) -> Callable[[Callable[..., Any]], Function]: ...

    def function(self, body: Callable[..., Any] | None = None, /, attributes: Mapping[str, Any] | None = None) -> Any:
        """A decorator: the ops that `body` runs, each with its task, become one FunctionDef.

        It is traced once for each set of argument types, shapes and tasks:

            @client.function
            def norm(x):
                return (x @ x).to("worker:1") ** 0.5

            assert norm(client.tensor([3.0, 4.0], "worker:0")).numpy() == 5
        """
        if body is None:
            return functools.partial(self.function, attributes=attributes)
        return self._remember(TracedFunction(self._dispatcher, body, attributes or {}))

    def load_function(self, source: Any) -> Function:
        """From a FunctionDef (a proto, bytes, text or a file), or a concrete `tf.function` with all that it calls."""
        return self._remember(LoadedFunction(self._dispatcher, *load_graph(source)))

    def _remember(self, function: Function) -> Function:
        self._functions[id(function)] = function
        return function

    def pack(self, parts: Sequence[Any]) -> Any:
        """One handle for a tensor, or a variable, on each of several tasks."""
        are_variables = all(isinstance(part, Variable) and spec_of(part) == spec_of(parts[0]) for part in parts)
        if not parts or not (are_variables or all(isinstance(part, Tensor) for part in parts)):
            raise CallError("pack takes tensors, or variables of one shape and type")
        packed = self._dispatcher.base.pack([node_of(part, wants_resource=True) for part in parts])
        if are_variables:
            return Variable(self._dispatcher, packed, spec_of(parts[0]))
        return Tensor(self._dispatcher, packed)

    def parallel(self, tasks: TasksLike) -> ParallelDevice:
        """A device that runs each op on all of `tasks` (a list, or a job's name) at once."""
        return ParallelDevice(self, known_group(tasks, self._dispatcher.base.known_tasks()), self._dispatcher.options)

    def is_alive(self, task: TaskLike) -> bool:
        """Whether the task answers this client now."""
        name, session = TaskName.parse(task), self._session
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
        self._session.wait()

    def cancel(self) -> None:
        """Cancel every call that has not finished, whichever thread made it. Each raises CANCELLED."""
        self._session.cancel_all()

    @contextlib.contextmanager
    def options(
        self, *, timeout: float | EllipsisType | None = ..., asynchronous: bool | None = None
    ) -> Iterator[None]:
        """Other settings for the calls that this thread makes inside the block."""
        options = self._dispatcher.options
        seconds = options.timeout if timeout is ... else _seconds(timeout)
        with options.changed(seconds, options.asynchronous if asynchronous is None else asynchronous):
            yield

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Run the calls in the block at once, and wait for them. The first to fail cancels the rest."""
        with self.options(asynchronous=True), self._dispatcher.base.all_or_nothing():
            yield

    def switch(self, cluster: Joinable, name: str | None = None) -> None:
        """Move to another cluster. Functions come along; tensors and variables are lost."""
        Runtime.check()
        self.close()
        if name is not None:
            self._wishes = self._wishes._replace(name=TaskName.parse(name))
        self._dispatcher.base = _join(cluster, self._wishes, self._dispatcher.options, None, {})
        self._dispatcher.cluster = cluster

    def close(self) -> None:
        """Finish asynchronous work, then let go of the cluster. Stopping a cluster closes its clients."""
        try:
            if not (self._session.is_closed or Runtime.is_inherited):
                self.wait()
        finally:
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._session.close()

    def __repr__(self) -> str:
        return f"<Client {self.name} closed>" if self._session.is_closed else f"<Client {self.name}>"


def connect(
    cluster: Joinable,
    *,
    timeout: float | None,
    asynchronous: bool,
    name: object,
    tasks: object,
    explicit_placement: bool,
    device_filters: Mapping[str, Sequence[str]],
) -> Client:
    options = Options(_seconds(timeout), asynchronous)
    wishes = _Wishes(None if name is None else TaskName.parse(name), explicit_placement)
    return Client(Dispatcher(_join(cluster, wishes, options, tasks, device_filters), options, cluster), wishes)


def rehearse(name: TaskName, tasks: Callable[[], Collection[TaskName]]) -> Client:
    """A client with no cluster, which checks the work that it is given."""
    return Client(Dispatcher(Rehearsal(name, tasks), Options(None, False)), _Wishes())


def session_of(client: Client) -> Session:
    """For the parts of tfcluster that manage a client's calls."""
    return client._session


def _join(
    cluster: Joinable, wishes: _Wishes, options: Options, tasks: object, device_filters: Mapping[str, Sequence[str]]
) -> Eager:
    def open_session(view: ClusterView) -> Session:
        known: Collection[TaskName] = view.state().tasks
        scope = None if tasks is None else known_group(tasks, known)
        filters = tuple(
            (who if known_group(who, known)[0].job == who else TaskName.parse(who), _filter_paths(visible, known))
            for who, visible in device_filters.items()
        )
        settings = Settings(view.admit_client(wishes.name), wishes.explicit_placement, filters)
        return Session(view, settings, scope, options)

    return Eager(cluster._admit(open_session))


def _filter_paths(visible: Sequence[str], known: Collection[TaskName]) -> tuple[str, ...]:
    paths = []
    for entry in [visible] if isinstance(visible, str) else visible:
        entry = entry.removeprefix("/job:") if entry.count("/") == 1 and entry.startswith("/job:") else entry
        task = known_group(entry, known)[0]
        paths.append(f"/job:{entry}" if task.job == entry else task.path)
    return tuple(paths)
