"""Sends ops to one task without TensorFlow's client, which spends an RPC on each upload, op, send and free."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cluster import protos
from cluster.client.transport import requests
from cluster.client.transport.free_list import FreeList
from cluster.errors import Code
from cluster.native import addresses
from cluster.native.addresses import TensorId
from cluster.native.context import Context
from cluster.native.dtypes import Array, DType
from cluster.native.handles import ArrayHandle, Handle
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp
from cluster.native.shapes import Spec
from cluster.network.channels import open_channel
from cluster.topology.names import Device, TaskName

# Tasks keep 32 bits of an id, and TensorFlow's client has the positive ones. Calls under way may take a few more.
_FIRST_OP_ID, _LAST_OP_ID = -2, -(2**31) + 2**24


def new_op_ids() -> Iterator[int]:
    """For all couriers of one context. A late request for one life must not name a tensor of the next on its port."""
    return itertools.count(_FIRST_OP_ID, -1)


class _CourierHandle(Handle):
    """It has a shape, and a tensor to free, once its op is known to have run."""

    known_shape: tuple[int, ...] | None = None

    def __init__(self, courier: Courier, address: TensorId, dtype: DType) -> None:
        super().__init__()
        self.dtype = dtype
        self.place = self._address = address
        self._courier = courier

    def __del__(self) -> None:
        super().__del__()
        if self.known_shape is not None:
            self._courier.drop(self.place)

    def _make(self) -> int:
        return addresses.borrow(
            self._courier.context.pointer, self.place, self.dtype, self.shape(), self._courier.device
        )

    def shape(self) -> tuple[int, ...]:
        assert self.known_shape is not None
        return self.known_shape


class Batch:
    """Ops that go in one request. Until it is sent, their outputs serve only as inputs to later ones in it."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._items: list[requests.Fields] = []
        self._outputs: list[list[_CourierHandle]] = []

    def add(self, op: BoundOp, inputs: Sequence[Handle]) -> list[Handle]:
        courier, op_id = self._courier, self._courier.new_op_id()
        self._items.append(requests.run(op_id, op, courier.device, [courier.as_input(handle) for handle in inputs]))
        outputs = [_CourierHandle(courier, TensorId(op_id, number), dtype) for number, dtype in enumerate(op.outputs)]
        self._outputs.append(outputs)
        return list(outputs)

    def send(self, expected: Sequence[Spec] = ()) -> None:
        """With `expected`, what is known of the last op's outputs, the value of a single small one comes back too."""
        courier, last = self._courier, self._outputs[-1]
        made = [[handle.place for handle in outputs] for outputs in self._outputs]
        fits = len(expected) == 1 and expected[0].fits(requests.PREVIEW_BYTES)
        if fits:
            self._items.append(requests.show(courier.as_input(last[0]), last[0].dtype, courier.device))
        elif fits is None:
            made.append([scratch := TensorId(courier.new_op_id(), 0)])
            self._items += requests.show_start(courier.as_input(last[0]), last[0].dtype, courier.device, scratch)
        answers = courier.free_then_send(self._items, made)
        for outputs, answer in zip(self._outputs, answers, strict=False):
            for handle, shape in zip(outputs, answer.shape, strict=True):
                handle.known_shape = tuple([dim.size for dim in shape.dim])
        if fits or (fits is None and Spec(last[0].dtype, last[0].shape()).fits(requests.PREVIEW_BYTES)):
            courier.previews[last[0].place] = _content(answers[-1 if fits else -2])


class Courier:
    """To the CPU of one life of a task.

    What sends is for worker threads. It blocks for as long as the task does not answer, and a KeyboardInterrupt inside
    grpcio would leave its locks held.
    """

    def __init__(
        self,
        context: Context,
        task: TaskName,
        life: int,
        address: str,
        *,
        is_alive: Callable[[], bool],
        op_ids: Iterator[int],
    ) -> None:
        self.context = context
        self.life = life
        self.is_spent = False
        self.device = Device(task).path
        # Values that came with their op's answer. Each serves one fetch.
        self.previews: dict[TensorId, bytes] = {}
        self._task = task
        self._is_alive = is_alive
        self._context_id = context.id
        self._op_ids = op_ids
        self._channel = open_channel(address)
        self._enqueue = self._channel.unary_unary(requests.ENQUEUE, _registered_method=True)
        self._free_list = FreeList(self._start_freeing)
        self._freeing: set[Any] = set()

    def close(self) -> None:
        self._channel.close()

    def new_op_id(self) -> int:
        op_id = next(self._op_ids)
        self.is_spent |= op_id < _LAST_OP_ID
        return op_id

    def has_preview(self, handle: Handle) -> bool:
        return isinstance(handle, _CourierHandle) and handle.place in self.previews

    def take_preview(self, handle: Handle) -> Array | None:
        if not isinstance(handle, _CourierHandle) or (content := self.previews.pop(handle.place, None)) is None:
            return None
        return _array(content, handle.dtype, handle.shape())

    def fetch(self, handle: Handle, dtype: DType, shape: tuple[int, ...]) -> Array:
        (answer,) = self._send([requests.show(self.as_input(handle), dtype, self.device)])
        return _array(_content(answer), dtype, shape)

    def fetch_strings(self, handle: Handle, shape: tuple[int, ...], longest: int) -> Array | None:
        """None if one has more than `longest` bytes."""
        answers = self._send(requests.show_strings(self.as_input(handle), self.device, longest))
        lengths = _array(_content(answers[0]), DType.int32, (-1,)).tolist()
        # The content is their lengths as varints, and then the strings end to end.
        content = _content(answers[1])
        if not all(0 <= length <= longest for length in lengths):
            return None
        edges = itertools.accumulate(lengths, initial=len(content) - sum(lengths))
        return np.array([content[start:end] for start, end in itertools.pairwise(edges)], object).reshape(shape)

    def drop(self, address: TensorId) -> None:
        self.previews.pop(address, None)
        self._free_list.add(address)

    def as_input(self, handle: Handle) -> requests.Fields:
        if isinstance(handle, ArrayHandle):
            return requests.enclosed(handle.array, handle.dtype)
        return requests.stored(handle.address(self.context.pointer), self.device)

    def free_then_send(
        self, items: list[requests.Fields], made: Sequence[Sequence[TensorId]]
    ) -> Sequence[protos.Proto]:
        # Ahead of the op, which may want their memory, or copy a variable that one of them still shares.
        dropped = self._free_list.take()
        try:
            return self._send([*map(requests.drop, dropped), *items])[len(dropped) :]
        except NativeError:
            self._free_list.add_doubtful((dropped, *made))
            raise

    def _send(self, items: Sequence[requests.Fields]) -> Sequence[protos.Proto]:
        import grpc

        request = requests.serialize(self._context_id, items)
        try:
            response = self._enqueue(request)
        except grpc.RpcError as error:
            text = error.details() or ""
            # A connection that breaks during a call has no code of its own.
            code = Code.UNAVAILABLE if text.startswith("Stream removed") else Code(error.code().name)
            raise NativeError(code, f"{text}\nThis came from remote target {self._task.path}") from None
        except ValueError:
            raise NativeError(Code.UNAVAILABLE, f"the connection to {self._task} is closed") from None
        answers: Sequence[protos.Proto] = protos.parse("eager.EnqueueResponse", response).queue_response
        return answers

    def _start_freeing(self, group: Sequence[TensorId]) -> None:
        if not self._is_alive():
            # Its port is anyone's by now, and gRPC would keep dialling it.
            self.close()
            return
        # If the courier is closed, or Python is ending and starts no thread, the task drops them with the context.
        with contextlib.suppress(ValueError, RuntimeError):
            call = self._enqueue.future(requests.serialize(self._context_id, [*map(requests.drop, group)]))
            # A call that nobody holds is cancelled.
            self._freeing.add(call)
            call.add_done_callback(self._freeing.discard)


def _content(answer: protos.Proto) -> bytes:
    return bytes(answer.tensor[0].tensor_content)


def _array(content: bytes, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(content, dtype.numpy).reshape(shape).copy()
