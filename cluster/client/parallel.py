"""A device made of several tasks, each of which runs every op on its own part."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from cluster.client.tensor import Tensor
from cluster.client.values.node import node_of
from cluster.client.variable import Variable
from cluster.errors import CallError, unknown
from cluster.native.shapes import Shape
from cluster.topology.names import TaskLike, TaskName

_REDUCERS = {"sum": "AddV2", "mean": "AddV2", "product": "Mul", "min": "Minimum", "max": "Maximum"}


class _Client(Protocol):
    def tensor(self, value: Any, task: TaskLike | None = None, dtype: Any = None) -> Tensor: ...

    def variable(self, value: Any, task: TaskLike | None = None, dtype: Any = None) -> Variable: ...

    def op(
        self, op_type: str, /, *inputs: Any, task: TaskLike | None = None, attrs: Mapping[str, Any] | None = None
    ) -> Any: ...

    def function(self, body: Callable[..., Any], /) -> Any: ...

    def options(self, *, asynchronous: bool) -> AbstractContextManager[None]: ...

    def together(self) -> AbstractContextManager[None]: ...


class ParallelTensor:
    """A tensor, or a variable, on each task of a parallel device."""

    def __init__(self, device: ParallelDevice, parts: Sequence[Tensor | Variable]) -> None:
        self.device = device
        self.parts = tuple(parts)

    @property
    def shape(self) -> Shape:
        """None for a size, or for the whole shape, on which the parts disagree."""
        shapes = [part.shape or () for part in self.parts]
        if len({len(shape) for shape in shapes}) > 1:
            return None
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))

    def numpy(self) -> list[Any]:
        """Fetch each part's value."""
        return [part.numpy() for part in self.parts]

    def __repr__(self) -> str:
        return f"<ParallelTensor {list(self.parts)}>"


class ParallelDevice:
    """Every call waits for all tasks. If one fails, the others are cancelled and its error is raised at once."""

    def __init__(self, client: _Client, tasks: Sequence[TaskName], one_timeout: AbstractContextManager[None]) -> None:
        self._one_timeout = one_timeout
        self._client = client
        self.tasks = tuple(tasks)
        self._reduce = client.function(self._all_reduce)

    def pack(self, values: Sequence[Any], dtype: Any = None) -> ParallelTensor:
        """One value for each task, in order."""
        parts = ParallelTensor(self, values)
        packed: ParallelTensor = self.run(lambda task, value: self._client.tensor(value, task, dtype), parts)
        return packed

    def unpack(self, tensor: ParallelTensor) -> list[Tensor]:
        """The tensor on each task, in order."""
        return [self._client.tensor(part) for part in tensor.parts]

    def variable(self, value: Any, dtype: Any = None) -> ParallelTensor:
        """A variable on each task, from one value or from a packed one."""
        made: ParallelTensor = self.run(lambda task, part: self._client.variable(part, task, dtype), value)
        return made

    def op(self, op_type: str, /, *inputs: Any, attrs: Mapping[str, Any] | None = None) -> Any:
        """Run an op on each task, with that task's part of each packed input."""
        return self.run(lambda task, *parts: self._client.op(op_type, *parts, task=task, attrs=attrs), *inputs)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function(task, *arguments)` for each task, with that task's part of each parallel argument."""
        shares = [self._share(arguments, index) for index in range(len(self.tasks))]
        with self._client.together():
            results = [function(task, *share) for task, share in zip(self.tasks, shares, strict=True)]
        if isinstance(results[0], tuple):
            return tuple(ParallelTensor(self, parts) for parts in zip(*results, strict=True))
        return None if results[0] is None else ParallelTensor(self, results)

    def all_reduce(self, tensor: ParallelTensor, reduction: str = "sum") -> ParallelTensor:
        """Every task gets the sum, mean, product, min or max of all parts."""
        if reduction not in _REDUCERS:
            raise CallError(unknown("reduction", reduction, _REDUCERS))
        if len({part.shape for part in tensor.parts}) > 1:
            raise CallError(f"all_reduce needs parts of one shape; got {[part.shape for part in tensor.parts]}")
        with self._one_timeout, self._client.options(asynchronous=False):
            return ParallelTensor(self, self._reduce(list(self.pack(tensor.parts).parts), reduction))

    def _all_reduce(self, parts: list[Tensor], reduction: str) -> list[Tensor]:
        # A tree of ordinary ops, not a collective op: one failed collective would abort all later ones.
        op, dtype = self._client.op, node_of(parts[0]).element_type
        if reduction == "mean" and dtype.numpy.itemsize < 8:
            # The sum may not fit a type that the mean does.
            parts = [op("Cast", part, attrs={"DstT": "int64" if "int" in dtype.name else "float64"}) for part in parts]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=False)
            parts = [op(_REDUCERS[reduction], *pair) for pair in pairs] + parts[len(parts) & ~1 :]
        total = parts[0]
        if reduction == "mean":
            total = op("Cast", op("Div", total, len(self.tasks)), attrs={"DstT": dtype})
        return [total.to(task) for task in self.tasks]

    def _share(self, argument: Any, index: int) -> Any:
        if isinstance(argument, ParallelTensor):
            if len(argument.parts) != len(self.tasks):
                raise CallError(f"got {len(argument.parts)} parts for {len(self.tasks)} tasks")
            return argument.parts[index]
        return [self._share(item, index) for item in argument] if isinstance(argument, list | tuple) else argument
