"""Sends one tensor from a task to another, whole."""

import functools
import itertools

import numpy as np

from cluster.client.calls.scheduler import in_background
from cluster.client.transport import requests
from cluster.client.transport.route import ByCourier, Router
from cluster.client.transport.stranded import Stranded
from cluster.client.transport.value import Value
from cluster.native.dtypes import DType
from cluster.native.handles import Handle
from cluster.native.library import NativeError
from cluster.native.ops import BoundOp, bind, encode_attr
from cluster.topology.names import Device

# Up to here the receiver asks while the sender is being told to send. Past it, that gains nothing.
_OVERLAP_BYTES = 2 * 2**20
_wire_numbers = itertools.count()
_free_wires: list[bytes] = []


def send_and_receive(router: Router, value: Value, target: Device) -> Handle:
    """The Send and Recv that TensorFlow's own copy makes, but under a name that is used again.

    Its copy makes up a new name each time, and each name leaves a kernel of 2 kB in the sender's cache for good.
    """
    try:
        wire = _free_wires.pop()
    except IndexError:
        wire = b"tfcluster_%d" % next(_wire_numbers)
    source = value.device.path
    connection, incarnation = router.connection, router.connection.incarnations[source]
    send, receive = _wire_ops(wire, source, incarnation, target.path, value.dtype)
    sender, sender_address = router.choose(value.device), connection.address_of(value.device.task)
    # Through a proxy, a send can fail while its task lives, and the receiver would wait for it.
    may_overlap = isinstance(sender, ByCourier) and router.state.is_direct

    def pull() -> list[Handle]:
        # Never cancelled: the sender would abort every later transfer of this client.
        return router.execute(receive, target, ())

    try:
        if may_overlap and value.dtype.is_plain and value.byte_size <= _OVERLAP_BYTES:
            receiving = in_background(pull)
            sender.execute(send, [value.handle])
            received: list[Handle] = receiving.outcome()
        else:
            sender.execute(send, [value.handle])
            received = pull()
    except NativeError:
        # The name is not used again, since a filler may be left under it.
        nothing = requests.enclosed(np.empty(0, value.dtype.numpy), value.dtype)
        filler = requests.run(requests.ANSWER_WITH_VALUES, send, source, [nothing])
        key = f"{source};{incarnation % 2**64:016x};{target.path};{wire.decode()};0:0"
        connection.stranded.add(sender_address, Stranded(connection.context.id, key, filler))
        raise
    _free_wires.append(wire)
    return received[0]


@functools.lru_cache(maxsize=4096)
def _wire_ops(wire: bytes, source: str, incarnation: int, destination: str, dtype: DType) -> tuple[BoundOp, BoundOp]:
    shared = (
        (b"tensor_name", encode_attr("string", wire)),
        (b"send_device", encode_attr("string", source)),
        (b"send_device_incarnation", encode_attr("int", incarnation)),
        (b"recv_device", encode_attr("string", destination)),
    )
    return bind("_Send", (dtype,), shared), bind("_Recv", (), (*shared, (b"tensor_type", encode_attr("type", dtype))))
