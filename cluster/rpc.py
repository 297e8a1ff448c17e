"""Calls the methods of an object in another process: a cluster's owner, a host's agent or a proxy.

An interface is a Protocol, and only its methods can be called. An error always travels back to the caller.
"""

import functools
import itertools
import logging
import pickle
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, cast

from cluster.errors import ClusterError

_logger = logging.getLogger(__name__)
_numbers = itertools.count(1)


class Request(NamedTuple):
    number: int
    method: str
    arguments: tuple[Any, ...]

    @classmethod
    def of(cls, method: str, *arguments: object) -> Request:
        return cls(next(_numbers), method, arguments)


class Answer(NamedTuple):
    number: int
    result: Any = None
    error: Exception | None = None

    def outcome(self) -> Any:
        if self.error:
            raise self.error
        return self.result


@functools.cache
def methods_of(interface: type) -> frozenset[str]:
    return frozenset(name for name in dir(interface) if not name.startswith("_"))


def perform(request: Request, interface: type, call: Callable[[Request], Any]) -> Answer:
    """On the serving side. The answer can be sent, whatever `call` raises."""
    try:
        if request.method not in methods_of(interface):
            raise ClusterError(f"{interface.__name__} has no method {request.method!r}")
        return Answer(request.number, call(request))
    except Exception as error:
        _logger.debug("%s failed", request.method, exc_info=True)
        return Answer(request.number, error=fit_to_travel(error))


def on(target: object) -> Callable[[Request], Any]:
    """Calls the requested method of `target`."""
    return lambda request: getattr(target, request.method)(*request.arguments)


def fit_to_travel(error: Exception) -> Exception:
    return error if _can_travel(error) else ClusterError(repr(error))


def _can_travel(error: Exception) -> bool:
    """Any other is a bug on the serving side, and must not pass for an error of the caller's own."""
    try:
        return isinstance(pickle.loads(pickle.dumps(error)), ClusterError | OSError)
    except Exception:
        return False


def await_answer(connection: Connection, request: Request, timeout: float) -> Answer | None:
    """None if the time ran out. Answers to earlier callers, who were interrupted, are skipped."""
    while connection.poll(timeout):
        answer: Answer = connection.recv()
        if answer.number == request.number:
            return answer
    return None


class StandIn:
    """Has the methods of `interface`, each of which hands its request to `ask`."""

    def __init__(self, interface: type, ask: Callable[[Request], Any]) -> None:
        self._interface = interface
        self._ask = ask

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or method not in methods_of(self._interface):
            raise AttributeError(method)
        return lambda *arguments: self._ask(Request.of(method, *arguments))


def stand_in[T](interface: Callable[..., T], ask: Callable[[Request], Any]) -> T:
    return cast(T, StandIn(cast(type, interface), ask))
