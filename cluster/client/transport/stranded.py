"""Frees tensors that were sent and never received. Each would lie with its sender for as long as the client lives."""

import contextlib
import threading
from collections import defaultdict, deque
from typing import NamedTuple

from cluster import protos
from cluster.client.calls.scheduler import in_background
from cluster.client.transport import requests
from cluster.network.channels import open_channel

_RECV_TENSOR = "/tensorflow.WorkerService/RecvTensor"


class Stranded(NamedTuple):
    """`filler` is a request item that sends an empty tensor under the same rendezvous `key`."""

    context_id: int
    key: str
    filler: requests.Fields


class StrandedTensors:
    """One thread for each sender, so that one which is paused holds up no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[Stranded]] = defaultdict(deque)

    def add(self, sender_address: str, tensor: Stranded) -> None:
        with self._lock:
            if sender_address not in self._waiting:
                in_background(lambda: self._free_all(sender_address))
            self._waiting[sender_address].append(tensor)

    def _next(self, address: str) -> Stranded | None:
        with self._lock:
            if self._waiting[address]:
                return self._waiting[address].popleft()
            del self._waiting[address]
            return None

    def _free_all(self, address: str) -> None:
        import grpc

        with open_channel(address, for_bookkeeping=True) as channel:
            while tensor := self._next(address):
                # If the sender is gone, so is the tensor.
                with contextlib.suppress(grpc.RpcError):
                    # Nobody knows whether it is there, or whether a receiver still waits for it, and a receive cannot
                    # be cancelled. With two fillers behind it, that receiver and this one both get something.
                    channel.unary_unary(requests.ENQUEUE)(requests.serialize(tensor.context_id, [tensor.filler] * 2))
                    receive = protos.new("eager.RecvTensorRequest", step_id=tensor.context_id, key=tensor.key)
                    channel.unary_unary(_RECV_TENSOR)(receive.SerializeToString())
