"""What engines work on. A user's Tensor is a thin cover over a Node."""

from cluster.client.calls.scheduler import Call
from cluster.client.session.session import Session
from cluster.client.transport.value import Value
from cluster.native.dtypes import DType
from cluster.native.shapes import Spec
from cluster.topology.names import Device, TaskName


class Node:
    """A tensor that has been computed, will be, or is part of a trace."""

    __slots__ = ("_parts", "_placement", "element_type")

    def __init__(self, dtype: DType, placement: Device | None, parts: tuple[Node, ...] = ()) -> None:
        self.element_type = dtype
        self._placement = placement
        self._parts = parts

    @property
    def spec(self) -> Spec:
        raise NotImplementedError

    @property
    def placement(self) -> Device | None:
        return self._placement

    @property
    def producer(self) -> Call | None:
        """The call that computes this tensor, until it has succeeded."""
        return None

    @property
    def task(self) -> TaskName | None:
        return (placement := self.placement) and placement.task

    @property
    def is_packed(self) -> bool:
        return bool(self._parts)

    @property
    def parts(self) -> tuple[Node, ...]:
        """What a packed tensor is made of; for any other, the tensor itself."""
        return self._parts or (self,)


class Result(Node):
    """The output of a call, which may not have run yet. Its memory on the task is freed when it is dropped."""

    __slots__ = ("_source", "index", "session")

    def __init__(
        self, session: Session, dtype: DType, placement: Device | None, source: Call | Value, index: int = 0
    ) -> None:
        super().__init__(dtype, placement)
        self.session = session
        self.index = index
        self._source = source

    @classmethod
    def of(cls, session: Session, value: Value, parts: tuple[Node, ...] = ()) -> Result:
        result = cls(session, value.dtype, value.device, value)
        result._parts = parts
        return result

    @property
    def producer(self) -> Call | None:
        source = self._source
        if not isinstance(source, Call):
            return None
        if not source.is_done or source.error:
            return source
        # Letting go of the call lets go of its other outputs.
        self._source = source.result[self.index]
        return None

    @property
    def value(self) -> Value:
        """Waits for it, and raises the error of its call."""
        source = self._source
        if isinstance(source, Call):
            source = self._source = self.session.result(source)[self.index]
        assert isinstance(source, Value)
        return source

    @property
    def placement(self) -> Device | None:
        """Where it is, or will be, without waiting if that is known."""
        if not isinstance(self._source, Call):
            return self._source.device
        return self._placement if self._placement and self.producer else self.value.device

    @property
    def spec(self) -> Spec:
        return Spec(self.element_type, self.value.shape)


class Symbol(Node):
    """Stands for a tensor that a function will compute or be given. `edge` is its name in the graph of `trace`."""

    __slots__ = ("_spec", "edge", "trace")

    def __init__(
        self, trace: object, edge: str, spec: Spec, placement: Device | None, parts: tuple[Node, ...] = ()
    ) -> None:
        super().__init__(spec.dtype, placement, parts)
        self.trace = trace
        self.edge = edge
        self._spec = spec

    @property
    def spec(self) -> Spec:
        return self._spec


class Cover:
    """What a user holds, and may pass to an op."""

    __slots__ = ()

    def _operand(self, wants_resource: bool) -> Node:
        raise NotImplementedError


def node_of(cover: Cover, wants_resource: bool = False) -> Node:
    """A variable gives its handle if a resource is wanted, and is read otherwise."""
    return cover._operand(wants_resource)
