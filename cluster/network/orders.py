"""How a proxy or a tunnel takes the requests of its host."""

import os
import resource
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from cluster import rpc
from cluster.network.guard.handover import offer_accepts
from cluster.network.plan import RelayControl

_OWNER_CHECK_SECONDS = 0.25


def take_orders(descriptor: int, owner: int, call: Callable[[rpc.Request], Any]) -> NoReturn:
    """The guard's channel comes first, and a keeper after each `listen`. The process ends with its owner."""

    def with_keeper(request: rpc.Request) -> Any:
        if request.method == "listen":
            request = request._replace(arguments=(*request.arguments, recv_handle(control)))
        return call(request)

    try:
        control = Connection(descriptor)
        offer_accepts(recv_handle(control))
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        while os.getppid() == owner:
            if control.poll(_OWNER_CHECK_SECONDS):
                control.send(rpc.perform(control.recv(), RelayControl, with_keeper))
    finally:
        os._exit(0)
