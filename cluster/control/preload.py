"""Loads what a client needs, beside other work."""

import contextlib
import threading
from collections.abc import Iterator

from cluster.errors import StartError


def _load() -> None:
    # Extension modules first: while TensorFlow's library loads, no other can.
    import grpc  # noqa: F401

    import cluster.client.client  # noqa: F401
    from cluster.native.library import warm_up

    # If this fails, so will the first real use, which reports it.
    with contextlib.suppress(StartError):
        warm_up()


@contextlib.contextmanager
def loading_client() -> Iterator[None]:
    loader = threading.Thread(target=_load, name="tfcluster-loader")
    loader.start()
    try:
        yield
    finally:
        loader.join()
