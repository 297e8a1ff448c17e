"""One call of `fit`, `evaluate` or `predict` under a strategy.

Keras runs it as if there were no strategy, on this worker's copy of each variable. So none of its own code for
strategies has any effect, whether that is right or wrong in the version at hand.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from . import metrics
from .replacing import Function, replaces
from .team import Team, team_of

_thread = threading.local()


@dataclass
class Session:
    """Only one that `trains` shares out work. Any other needs no peer, so the chief may make it alone."""

    model: Any
    strategy: Any
    trains: bool
    # The rest is for `fit`.
    needs_aligning: bool = False
    may_stop_at_any_batch: bool = False
    training_data: Any = None
    batches_done: int = 0
    batches_to_skip: int = 0
    first_epoch: int = 0

    @property
    def is_mirrored(self) -> bool:
        return isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy)

    @property
    def team(self) -> Team:
        return team_of(self.strategy)

    def align(self) -> None:
        # A GAN has several optimizers, as attributes.
        optimizers = [value for value in vars(self.model).values() if isinstance(value, keras.Optimizer)]
        owners = [self.model, *optimizers, *self.model.metrics]
        self.team.align([variable for owner in owners for variable in owner.variables])
        self.needs_aligning = False


def current() -> Session | None:
    return getattr(_thread, "session", None)


def fitting_together(model: Any) -> Session | None:
    """The session, if it trains this model on a team."""
    session = current()
    return session if session and session.model is model and session.trains and session.is_mirrored else None


@contextlib.contextmanager
def entered(session: Session) -> Iterator[None]:
    outer, _thread.session = current(), session
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread, "session", outer)
        if session.is_mirrored and session is not outer:
            stack.enter_context(outside_any_scope())
            stack.callback(metrics.give_back_those_of_the_script, session.model)
            metrics.use_own_copies(session.model)
        yield


@contextlib.contextmanager
def outside_any_scope() -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    creators, graph._variable_creator_stack = graph._variable_creator_stack, []
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()
        graph._variable_creator_stack = creators


def is_as_one_process() -> bool:
    session = current()
    return bool(session and session.is_mirrored and not tf.distribute.has_strategy())


@replaces("tensorflow.python.distribute.distribute_lib:StrategyExtendedV2.update")
def _update_own_copy(
    original: Function, self: Any, var: Any, fn: Function, args: Any = (), kwargs: Any = None, group: bool = True
) -> Any:
    """An optimizer keeps the strategy under which it was made."""
    if not is_as_one_process():
        return original(self, var, fn, args, kwargs, group)
    result = fn(var, *args, **kwargs or {})
    return result if group else [result]


@replaces("tensorflow.python.distribute.distribute_lib:StrategyExtendedV2.colocate_vars_with")
def _create_own_copy(original: Function, self: Any, colocate_with_variable: Any) -> Any:
    return contextlib.nullcontext() if is_as_one_process() else original(self, colocate_with_variable)
