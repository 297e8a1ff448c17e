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
    def __init__(self, link: Link, address: Address, dtype: DType, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._address: Address = address
        self._link = link
        self._dtype = dtype
        self._shape = shape

    def __del__(self) -> None:
        super().__del__()
        self._link.drop(self._address)

    def _make(self) -> int:
        return addresses.borrow(self._link.context.pointer, self._address, self._dtype, self._shape, self._link.device)

    def shape(self) -> tuple[int, ...]:
        return self._shape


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

    def execute(
        self, op: BoundOp, inputs: Sequence[Handle], expected: Sequence[Spec] = (), timeout: float | None = None
    ) -> list[Handle]:
        """With `expected`, what is known of the outputs, the value of a single small one comes back too."""
        op_id = next(self._op_ids)
        self.is_spent |= op_id < _LAST_OP_ID
        outputs = [Address(op_id, number) for number in range(len(op.outputs))]
        items = [requests.run(op_id, op, self.device, [self._input(handle) for handle in inputs])]
        made = [outputs]
        fits = len(expected) == 1 and expected[0].fits(requests.PREVIEW_BYTES)
        if fits:
            items.append(requests.show(requests.stored(outputs[0], self.device), op.outputs[0], self.device))
        elif fits is None:
            made.append([scratch := Address(next(self._op_ids), 0)])
            items += requests.show_start(requests.stored(outputs[0], self.device), op.outputs[0], self.device, scratch)
        answers = self._free_then_send(items, made, timeout)
        shapes = [tuple([dim.size for dim in shape.dim]) for shape in answers[0].shape]
        if fits or (fits is None and Spec(op.outputs[0], shapes[0]).fits(requests.PREVIEW_BYTES)):
            self.previews[outputs[0]] = _array(answers[1 if fits else 2], op.outputs[0], shapes[0])
        return [_LinkHandle(self, *output) for output in zip(outputs, op.outputs, shapes, strict=True)]

    def fetch(self, handle: Handle, dtype: DType, shape: tuple[int, ...], timeout: float | None = None) -> Array:
        address = handle.address(self.context.pointer)
        if (preview := self.previews.pop(address, None)) is not None:
            return preview
        item = requests.show(requests.stored(address, self.device), dtype, self.device)
        return _array(self._send([item], timeout)[0], dtype, shape)

    def fetch_strings(self, handle: Handle, shape: tuple[int, ...], longest: int, timeout: float) -> Array | None:
        """None if one has more than `longest` bytes."""
        answers = self._send(requests.show_strings(self._input(handle), self.device, longest), timeout)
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

    def _input(self, handle: Handle) -> requests.Fields:
        if isinstance(handle, ArrayHandle):
            return requests.enclosed(handle.array, handle.dtype)
        return requests.stored(handle.address(self.context.pointer), self.device)

    def _free_then_send(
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
