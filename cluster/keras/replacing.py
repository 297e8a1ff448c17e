"""Replaces functions of Keras and TensorFlow, after a check that they are the ones that we know."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

Function = Callable[..., Any]
KERAS_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
TRAINER = "keras.src.backend.tensorflow.trainer:" + ("Trainer" if KERAS_VERSION >= (3, 16) else "TensorFlowTrainer")
_wanted: list[tuple[str, Function]] = []


def replaces(*paths: str) -> Callable[[Function], Function]:
    """The replacement takes the original first. Any other parameter that it names must be the original's too."""

    def register(replacement: Function) -> Function:
        _wanted.extend((path, replacement) for path in paths)
        return replacement

    return register


def replace_all() -> None:
    """All or none. Raises LookupError for a function that is missing or has changed."""
    for owner, name, original, replacement in [_find(*wanted) for wanted in _wanted]:
        setattr(owner, name, in_place_of(original, replacement))


def _find(path: str, replacement: Function) -> tuple[object, str, Any, Function]:
    owner_path, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
        original = getattr(owner, name)
    except (ImportError, AttributeError):
        raise LookupError(f"it has no {path}") from None
    ours, theirs = _parameters(replacement)[1:], _parameters(getattr(original, "fget", original))
    if ours != theirs[: len(ours)]:
        raise LookupError(f"its {path} takes other arguments")
    return owner, name, original, replacement


def _parameters(function: Function) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def in_place_of(original: Any, replacement: Function) -> Any:
    if isinstance(original, property):
        return property(in_place_of(original.fget, replacement), original.fset)

    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords)

    return call


@contextlib.contextmanager
def replaced_for_now(owner: Any, name: str, replacement: Function) -> Iterator[None]:
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, in_place_of(original, replacement))
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def making_ops_with(replacement: Function, only_in: Any = None) -> contextlib.AbstractContextManager[None]:
    """On this thread, in one graph or all. The replacement takes the original, the op's type, its inputs and more."""
    thread = threading.get_ident()

    def make_op(original: Function, graph: Any, *arguments: Any, **keywords: Any) -> Any:
        make, is_ours = functools.partial(original, graph), threading.get_ident() == thread and only_in in (None, graph)
        return replacement(make, *arguments, **keywords) if is_ours else make(*arguments, **keywords)

    return replaced_for_now(tf.__internal__.FuncGraph, "_create_op_internal", make_op)
