import pickle
from multiprocessing import Pipe
from typing import Protocol

import pytest

from cluster import ClusterError, ConfigError, rpc


class Interface(Protocol):
    def fail(self, error): ...


class Target:
    def fail(self, error):
        raise error

    def secret(self):
        return 1


def ask(request):
    return pickle.loads(pickle.dumps(rpc.perform(request, Interface, rpc.on(Target())))).outcome()


@pytest.mark.parametrize(
    ("raised", "arrives_as"),
    [(ConfigError("why"), ConfigError), (KeyError("why"), ClusterError), (OSError("why", lambda: 0), ClusterError)],
)
def test_every_error_travels_back(raised, arrives_as):
    with pytest.raises(arrives_as, match="why"):
        rpc.stand_in(Interface, ask).fail(raised)


def test_only_the_methods_of_the_interface_can_be_called():
    assert not hasattr(rpc.stand_in(Interface, ask), "secret")
    with pytest.raises(ClusterError, match="Interface has no method 'secret'"):
        ask(rpc.Request.of("secret"))


def test_the_answer_to_an_interrupted_caller_is_skipped():
    ours, theirs = Pipe()
    with ours, theirs:
        earlier, later = rpc.Request.of("fail"), rpc.Request.of("fail")
        theirs.send(rpc.Answer(earlier.number, "stale"))
        assert rpc.await_answer(ours, later, 0) is None
        theirs.send(rpc.Answer(later.number, "own"))
        assert rpc.await_answer(ours, later, 30).result == "own"
