"""What a forked copy of this process may do with what it inherited.

The copy shares every socket with its parent, and has none of its threads. A word on one of those sockets would give
the parent an answer that was meant for somebody else.
"""

import os
import sys
import weakref
from typing import Any, Protocol

from cluster.errors import CallError, Code

_WAY_OUT = (
    'Start the child with multiprocessing.get_context("spawn") instead, give the cluster a name, '
    "and have the child call Cluster.attach(name)."
)


class _Closable(Protocol):
    def close(self) -> None: ...


_to_close: weakref.WeakSet[Any] = weakref.WeakSet()
_to_keep: weakref.WeakSet[Any] = weakref.WeakSet()


class Runtime:
    """TensorFlow's runtime, which does not survive a fork once it has a context or a server."""

    is_started = False
    is_inherited = False

    @classmethod
    def start(cls) -> None:
        cls.check()
        cls.is_started = True

    @classmethod
    def check(cls) -> None:
        if cls.is_inherited:
            raise refusal("TensorFlow's runtime was running before this process was forked, and does not survive that")


def refusal(reason: str) -> CallError:
    return CallError(f"{reason}. {_WAY_OUT}", Code.FAILED_PRECONDITION)


def closed_in_children[C: _Closable](descriptor: C) -> C:
    """For a descriptor whose closing tells others that this process is gone."""
    _to_close.add(descriptor)
    return descriptor


def kept_in_children(resource: object) -> None:
    """For an object whose finalizer would act on a socket that the parent still uses."""
    _to_keep.add(resource)


def _has_own_context() -> bool:
    module = sys.modules.get("tensorflow.python.eager.context")
    return bool(getattr(getattr(module, "_context", None), "_initialized", False))


def _become_child() -> None:
    Runtime.is_inherited = Runtime.is_started or _has_own_context()
    for descriptor in list(_to_close):
        descriptor.close()
    for resource in list(_to_keep):
        import ctypes

        # A reference that even the interpreter's exit does not drop.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


os.register_at_fork(after_in_child=_become_child)
