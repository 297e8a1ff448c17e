"""Sends one tensor from a task to another, whole."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from cluster.client.courier import Courier
from cluster.client.dispatch import Dispatch
from cluster.client.scheduler import in_background
from cluster.client.value import Value
from cluster.native.dtypes import DType
from cluster.native.handles import ArrayHandle, Handle
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp, bind, encode_attr
from cluster.topology.names import Device

# Up to here the receiver asks while the sender is being told to send. Past it, that gains nothing.
_OVERLAP_BYTES = 2 * 2**20
_wire_numbers = itertools.count()
_free_wires: list[bytes] = []


def over_wire(dispatch: Dispatch, value: Value, target: Device) -> Handle:
    """The Send and Recv that TensorFlow's own copy makes, but under a name that is used again.

    Its copy makes up a new name each time, and each name leaves a kernel of 2 kB in the sender's cache for good.
    """
    try:
        wire = _free_wires.pop()
    except IndexError:
        wire = b"tfcluster_%d" % next(_wire_numbers)
    source = value.device.path
    send, receive = _wire_ops(wire, source, dispatch.connection.incarnations[source], target.path, value.dtype)
    courier = dispatch.courier_to(value.device)

    def pull() -> list[Handle]:
        # Never cancelled: the sender would abort every later transfer of this client.
        return dispatch.execute(receive, target, ())

    if courier and courier.is_direct and value.dtype.is_plain and value.byte_size <= _OVERLAP_BYTES:
        receiving = in_background(pull)
        _send_to_waiting_receiver(courier, send, value)
        received: list[Handle] = receiving.outcome()
    else:
        dispatch.execute(send, value.device, [value.handle])
        received = pull()
    # After a failure the name is not freed, as the tensor may still lie under it.
    _free_wires.append(wire)
    return received[0]


def _send_to_waiting_receiver(courier: Courier, send: BoundOp, value: Value) -> None:
    try:
        courier.execute(send, [value.handle])
    except NativeError:
        # It would hold a thread of its task for good. Behind a proxy, a partition could stop this too.
        nothing = ArrayHandle(courier.context.pointer, np.empty(0, value.dtype.numpy), value.dtype)
        in_background(lambda: courier.execute(send, [nothing]))
        raise


@functools.lru_cache(maxsize=4096)
def _wire_ops(wire: bytes, source: str, incarnation: int, destination: str, dtype: DType) -> tuple[BoundOp, BoundOp]:
    shared = (
        (b"tensor_name", encode_attr("string", wire)),
        (b"send_device", encode_attr("string", source)),
        (b"send_device_incarnation", encode_attr("int", incarnation)),
        (b"recv_device", encode_attr("string", destination)),
    )
    return bind("_Send", (dtype,), shared), bind("_Recv", (), (*shared, (b"tensor_type", encode_attr("type", dtype))))
