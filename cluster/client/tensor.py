"""A tensor on some task, and what it has in common with a variable."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cluster.client.engines.dispatcher import Dispatcher
from cluster.client.engines.engine import no_value
from cluster.client.operators import arithmetic, indexing
from cluster.client.operators.builder import Builder, shape_of
from cluster.client.values.node import Cover, Node, Result, node_of
from cluster.errors import CallError, ClusterError
from cluster.native.dtypes import Array, DType, to_array
from cluster.native.shapes import Shape
from cluster.topology.names import Device, TaskLike, TaskName

_SHOWN_ELEMENTS, _SHOWN_CHARACTERS = 100, 2000
_SHOW_SECONDS = 1.0


def _binary(function: np.ufunc) -> Callable[[ArrayLike, Any], Tensor]:
    return lambda self, other: self._apply(function, self, other)


def _reflected(function: np.ufunc) -> Callable[[ArrayLike, Any], Tensor]:
    return lambda self, other: self._apply(function, other, self)


def _unary(function: np.ufunc) -> Callable[[ArrayLike], Tensor]:
    return lambda self: self._apply(function, self)


def unwrap(item: Any) -> Any:
    """An operand or a part of an index, with nodes for its tensors and variables."""
    if isinstance(item, slice):
        return slice(*map(unwrap, (item.start, item.stop, item.step)))
    return node_of(item) if isinstance(item, Cover) else item


def unwrap_key(key: Any) -> list[Any]:
    """The parts of an index."""
    return list(map(unwrap, key if isinstance(key, tuple) else [key]))


class ArrayLike(Cover):
    """Operators and indexing work as on a NumPy array, and their results stay on the task.

    Where Python wants a value, as in `if` or `==`, it is fetched rather than silently compared by identity.
    """

    __slots__ = ("_dispatcher", "_node")
    __hash__ = object.__hash__

    def __init__(self, dispatcher: Dispatcher, node: Node) -> None:
        self._dispatcher = dispatcher
        self._node = node

    @property
    def shape(self) -> Shape:
        """Its sizes. Inside a function, None stands for one that is not known yet."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its elements."""
        raise NotImplementedError

    def numpy(self) -> Any:
        """Fetch the value: an array, or a NumPy scalar or bytes where the shape is empty."""
        raise NotImplementedError

    @property
    def task(self) -> TaskName | None:
        """Where it is or will be, such as "worker:0". None inside a function, for a node that was given no task."""
        return self._node.task

    @property
    def device(self) -> str:
        """TensorFlow's full name for its device."""
        node = self._node
        placement = node.value.device if isinstance(node, Result) else node.placement
        return placement.path if placement else ""

    @property
    def ndim(self) -> int | None:
        """The number of its dimensions."""
        return None if self.shape is None else len(self.shape)

    @property
    def T(self) -> Tensor:
        """With its axes in the opposite order."""
        with self._dispatcher.options:
            order = range(len(shape_of(node := node_of(self))))[::-1]
            return Tensor(self._dispatcher, indexing.transpose(Builder(self._dispatcher, [node]), node, order))

    def __len__(self) -> int:
        if not self.shape or self.shape[0] is None:
            raise TypeError(f"a tensor of shape {self.shape} has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        # A variable is read once, so that all rows are from one moment.
        return map(Tensor(self._dispatcher, node_of(self)).__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        with self._dispatcher.options:
            node, parts = node_of(self), unwrap_key(key)
            return Tensor(self._dispatcher, indexing.take(Builder(self._dispatcher, [node, *parts]), node, parts))

    def _apply(self, function: np.ufunc, *operands: Any) -> Tensor:
        with self._dispatcher.options:
            values = list(map(unwrap, operands))
            return Tensor(self._dispatcher, arithmetic.apply(Builder(self._dispatcher, values), function, *values))

    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.true_divide), _reflected(np.true_divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder), _reflected(np.remainder)
    __pow__, __rpow__ = _binary(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _binary(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift), _reflected(np.right_shift)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """NumPy turns `array + tensor` into a call of this. All its other functions get the fetched value."""
        is_operator = method == "__call__" and function in arithmetic.FUNCTIONS and not keywords
        if is_operator and isinstance(inputs[0], np.ndarray | np.generic):
            return self._apply(function, *inputs)
        # To write into a fetched copy would change nothing.
        if any(isinstance(target, ArrayLike) for target in (inputs[:1] if method == "at" else keywords.get("out", ()))):
            return NotImplemented
        keywords = {name: _fetched(value) for name, value in keywords.items()}
        return getattr(function, method)(*map(_fetched, inputs), **keywords)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only a tensor that holds a single integer can be an index")
        return int(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.numpy(), digits)

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else repr(self)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __contains__(self, item: object) -> bool:
        return bool(np.any(self == item))

    def __eq__(self, other: object) -> Any:
        other = other.numpy() if isinstance(other, ArrayLike) else other
        if self.dtype.kind == "O":
            # Text was encoded on its way into this tensor, so it is for the comparison too.
            with contextlib.suppress(CallError):
                other = to_array(other, DType.string)[0]
        return self.numpy() == other

    def __ne__(self, other: object) -> Any:
        return np.logical_not(self == other)

    def _describe(self, type_name: str) -> str:
        """With the value, if that is small and showing it can neither hang nor use up a fault or an error."""
        text = f"{type(self).__name__} {type_name} {self.shape} on {self.task}"
        node, options = self._node, self._dispatcher.options
        is_small = math.prod(size or 0 for size in self.shape or ()) <= _SHOWN_ELEMENTS
        if is_small and isinstance(node, Result) and not node.is_packed and node.session.is_quiet(node.value):
            with contextlib.suppress(ClusterError), options.changed(min(options.timeout or math.inf, _SHOW_SECONDS)):
                value = np.array2string(np.asarray(self.numpy(), self.dtype), separator=", ")
                if len(value) <= _SHOWN_CHARACTERS:
                    text += f":\n{value}" if "\n" in value else f": {value}"
        return f"<{text}>"


def _fetched(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, ArrayLike) else value


class Tensor(ArrayLike):
    """A value on a task. It never changes, and its memory there is freed when it is dropped.

    Operators and indexing work as on a NumPy array, and run on the task of the first tensor:

        x = client.tensor([[1.0, 2.0], [3.0, 4.0]], "worker:0")
        y = (x @ x.T)[0] + 1
        assert y.task == "worker:0"
        assert y.numpy().tolist() == [6, 12]
    """

    __slots__ = ()

    def _operand(self, wants_resource: bool) -> Node:
        return self._node

    @property
    def shape(self) -> Shape:
        return self._node.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.element_type.numpy

    def numpy(self) -> Any:
        array = self._dispatcher.base.fetch(self._node)
        return array if array.ndim else array[()]

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """What a packed tensor is made of; for any other, the tensor itself."""
        return tuple(Tensor(self._dispatcher, part) for part in self._node.parts) if self._node.is_packed else (self,)

    def to(self, task: TaskLike) -> Tensor:
        """A copy on another task. The bytes go straight from one to the other."""
        return Tensor(self._dispatcher, self._dispatcher.engine.copy(self._node, Device.parse(task)))

    def wait(self) -> Tensor:
        """Wait until an asynchronous client has computed it, and raise the error if that failed."""
        if not isinstance(self._node, Result):
            no_value()
        _ = self._node.value
        return self

    def cancel(self) -> None:
        """Cancel the asynchronous call that computes this tensor, if it has not finished."""
        if isinstance(self._node, Result) and (call := self._node.producer):
            self._node.session.cancel(call)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a tensor never changes; make a variable of it with client.variable(tensor, task)")

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __repr__(self) -> str:
        type_name = self._node.element_type.name
        if call := self._node.producer:
            return f"<Tensor {type_name} from {call.what}: {'failed' if call.error else 'pending'}>"
        return self._describe(type_name)
