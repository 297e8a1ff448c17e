"""Sends ops to one task without TensorFlow's client, which spends an RPC on each upload, op, send and free."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster import protos
from cluster.client import requests
from cluster.client.garbage import Garbage
from cluster.errors import Code
from cluster.native import addresses
from cluster.native.addresses import Address
from cluster.native.context import Context
from cluster.native.dtypes import Array, DType
from cluster.native.handles import ArrayHandle, Handle
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp
from cluster.native.shapes import Spec
from cluster.network.channels import open_channel
from cluster.topology.names import Device, TaskName

_ENQUEUE = "/tensorflow.eager.EagerService/Enqueue"
# Tasks keep 32 bits of an id, and TensorFlow's client has the positive ones. Calls under way may take a few more.
_FIRST_OP_ID, _LAST_OP_ID = -2, -(2**31) + 2**24


class _LinkHandle(Handle):
    """It has a shape, and a tensor to free, once its op is known to have run."""

    known_shape: tuple[int, ...] | None = None

    def __init__(self, link: Link, address: Address, dtype: DType) -> None:
        super().__init__()
        self.dtype = dtype
        self.place = self._address = address
        self._link = link

    def __del__(self) -> None:
        super().__del__()
        if self.known_shape is not None:
            self._link.drop(self.place)

    def _make(self) -> int:
        return addresses.borrow(self._link.context.pointer, self.place, self.dtype, self.shape(), self._link.device)

    def shape(self) -> tuple[int, ...]:
        assert self.known_shape is not None
        return self.known_shape


class Batch:
    """Ops that go in one request. Until it is sent, their outputs serve only as inputs to later ones in it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._items: list[requests.Fields] = []
        self._outputs: list[list[_LinkHandle]] = []

    def add(self, op: BoundOp, inputs: Sequence[Handle]) -> list[Handle]:
        link, op_id = self._link, self._link.new_op_id()
        self._items.append(requests.run(op_id, op, link.device, [link.as_input(handle) for handle in inputs]))
        outputs = [_LinkHandle(link, Address(op_id, number), dtype) for number, dtype in enumerate(op.outputs)]
        self._outputs.append(outputs)
        return list(outputs)

    def send(self, expected: Sequence[Spec] = (), timeout: float | None = None) -> None:
        """With `expected`, what is known of the last op's outputs, the value of a single small one comes back too."""
        link, last = self._link, self._outputs[-1]
        made = [[handle.place for handle in outputs] for outputs in self._outputs]
        fits = len(expected) == 1 and expected[0].fits(requests.PREVIEW_BYTES)
        if fits:
            self._items.append(requests.show(link.as_input(last[0]), last[0].dtype, link.device))
        elif fits is None:
            made.append([scratch := Address(link.new_op_id(), 0)])
            self._items += requests.show_start(link.as_input(last[0]), last[0].dtype, link.device, scratch)
        answers = link.free_then_send(self._items, made, timeout)
        for outputs, answer in zip(self._outputs, answers, strict=False):
            for handle, shape in zip(outputs, answer.shape, strict=True):
                handle.known_shape = tuple([dim.size for dim in shape.dim])
        if fits or (fits is None and Spec(last[0].dtype, last[0].shape()).fits(requests.PREVIEW_BYTES)):
            link.previews[last[0].place] = _array(answers[-1 if fits else -2], last[0].dtype, last[0].shape())


class Link:
    """To the CPU of one life of a task. With no timeout, a call blocks for as long as the task does not answer."""

    def __init__(self, context: Context, task: TaskName, life: int, address: str, is_direct: bool) -> None:
        self.context = context
        self.life = life
        self.is_direct = is_direct
        self.is_spent = False
        self.device = Device(task).path
        # Values that came with their op's answer. Each serves one fetch.
        self.previews: dict[Address, Array] = {}
        self._task = task
        self._context_id = context.id
        self._op_ids = itertools.count(_FIRST_OP_ID, -1)
        self._channel = open_channel(address)
        self._enqueue = self._channel.unary_unary(_ENQUEUE, _registered_method=True)
        self._garbage = Garbage(self._start_freeing)
        self._freeing: set[Any] = set()

    def close(self) -> None:
        self._channel.close()

    def new_op_id(self) -> int:
        op_id = next(self._op_ids)
        self.is_spent |= op_id < _LAST_OP_ID
        return op_id

    def execute(self, op: BoundOp, inputs: Sequence[Handle], expected: Sequence[Spec] = ()) -> list[Handle]:
        batch = Batch(self)
        outputs = batch.add(op, inputs)
        batch.send(expected)
        return outputs

    def fetch(self, handle: Handle, dtype: DType, shape: tuple[int, ...], timeout: float | None = None) -> Array:
        address = handle.address(self.context.pointer)
        if (preview := self.previews.pop(address, None)) is not None:
            return preview
        item = requests.show(requests.stored(address, self.device), dtype, self.device)
        return _array(self._send([item], timeout)[0], dtype, shape)

    def fetch_strings(self, handle: Handle, shape: tuple[int, ...], longest: int, timeout: float) -> Array | None:
        """None if one has more than `longest` bytes."""
        answers = self._send(requests.show_strings(self.as_input(handle), self.device, longest), timeout)
        lengths = _array(answers[0], DType.int32, (-1,)).tolist()
        # The content is their lengths as varints, and then the strings end to end.
        content = answers[1].tensor[0].tensor_content
        if not all(0 <= length <= longest for length in lengths):
            return None
        edges = itertools.accumulate(lengths, initial=len(content) - sum(lengths))
        return np.array([content[start:end] for start, end in itertools.pairwise(edges)], object).reshape(shape)

    def drop(self, address: Address) -> None:
        self.previews.pop(address, None)
        self._garbage.add(address)

    def as_input(self, handle: Handle) -> requests.Fields:
        if isinstance(handle, ArrayHandle):
            return requests.enclosed(handle.array, handle.dtype)
        return requests.stored(handle.address(self.context.pointer), self.device)

    def free_then_send(
        self, items: list[requests.Fields], made: Sequence[Sequence[Address]], timeout: float | None
    ) -> Sequence[protos.Proto]:
        # Ahead of the op, which may want their memory, or copy a variable that one of them still shares.
        dropped = self._garbage.take()
        try:
            return self._send([*map(requests.drop, dropped), *items], timeout)[len(dropped) :]
        except BaseException:
            self._garbage.add_doubtful((dropped, *made))
            raise

    def _send(self, items: Sequence[requests.Fields], timeout: float | None) -> Sequence[protos.Proto]:
        import grpc

        request = requests.serialize(self._context_id, items)
        try:
            response = self._enqueue(request, timeout)
        except grpc.RpcError as error:
            text = error.details() or ""
            # A connection that breaks during a call has no code of its own.
            code = Code.UNAVAILABLE if text.startswith("Stream removed") else Code(error.code().name)
            raise NativeError(code, f"{text}\nThis came from remote target {self._task.path}") from None
        except ValueError:
            raise NativeError(Code.UNAVAILABLE, f"the connection to {self._task} is closed") from None
        answers: Sequence[protos.Proto] = protos.parse("eager.EnqueueResponse", response).queue_response
        return answers

    def _start_freeing(self, group: Sequence[Address]) -> None:
        # If the link is closed, or Python is ending and starts no thread, the task drops them with the context.
        with contextlib.suppress(ValueError, RuntimeError):
            call = self._enqueue.future(requests.serialize(self._context_id, [*map(requests.drop, group)]))
            # A call that nobody holds is cancelled.
            self._freeing.add(call)
            call.add_done_callback(self._freeing.discard)


def _array(answer: protos.Proto, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(answer.tensor[0].tensor_content, dtype.numpy).reshape(shape).copy()
