"""Where a call of `fit`, `evaluate` or `predict` enters a session."""

from __future__ import annotations

import itertools
from typing import Any

import keras
import tensorflow as tf

from . import data, parameter_server, session
from .messages import say_once
from .replacing import KERAS_VERSION, TRAINER, Function, replaces
from .session import Session
from .step import AS_TRACED, Step
from .team import strategy_of

_CUSTOM_STEP_RULE = (
    "train_step sees the global batch, as on one process. If it scales its loss for the workers, "
    "it must do so with strategy.num_replicas_in_sync or tf.nn.compute_average_loss"
)


@replaces(f"{TRAINER}.fit", f"{TRAINER}.train_on_batch")
def _train(original: Function, self: Any, *arguments: Any, **keywords: Any) -> Any:
    if not (strategy := strategy_of(self) or _strategy_around(self)):
        return original(self, *arguments, **keywords)
    training = Session(self, strategy, trains=True, first_epoch=keywords.get("initial_epoch", 0))
    if not training.is_mirrored or training.team.is_leader:
        say_once("making Keras 3 right across workers; --no-keras-fixes turns this off")
        if training.is_mirrored and type(self).train_step is not keras.Model.train_step:
            say_once(_CUSTOM_STEP_RULE)
    return _run(training, original, *arguments, **keywords)


@replaces(*(f"{TRAINER}.{name}" for name in ("evaluate", "test_on_batch", "predict", "predict_on_batch")))
def _infer(original: Function, self: Any, *arguments: Any, **keywords: Any) -> Any:
    # The validation in `fit` is part of its session.
    if keywords.get("_use_cached_eval_dataset") or not (strategy := strategy_of(self) or _strategy_around(self)):
        return original(self, *arguments, **keywords)
    return _run(Session(self, strategy, trains=False), original, *arguments, **keywords)


def _strategy_around(model: Any) -> Any:
    """A callback may use a model that only the scope around `fit` made a distributed one."""
    current = session.current()
    return current.strategy if current and current.model is model else None


def _run(new: Session, original: Function, *arguments: Any, **keywords: Any) -> Any:
    with session.entered(new):
        return original(new.model, *arguments, **keywords)


@replaces(f"{TRAINER}.distribute_strategy")
def _no_strategy(original: Function, self: Any) -> Any:
    return tf.distribute.get_strategy() if session.current() else original(self)


@replaces(f"{TRAINER}.jit_compile")
def _no_xla(original: Function, self: Any) -> Any:
    """XLA can reach neither a variable on another task nor our exchanges."""
    return not session.current() and original(self)


@replaces(f"{TRAINER}._maybe_symbolic_build")
def _build_at_the_first_step(original: Function, self: Any, *arguments: Any, **keywords: Any) -> None:
    """To build beforehand would use up a batch, and fail on a model that has only a `train_step`."""
    if not session.current():
        original(self, *arguments, **keywords)


@replaces(f"{TRAINER}._make_function")
def _make_function(original: Function, self: Any, step_function: Function) -> Function:
    if not (made_in := session.current()):
        made_in = Session(self, strategy_of(self), trains=False)
    if not made_in.strategy:
        return original(self, step_function)  # type: ignore[no-any-return]
    if not made_in.is_mirrored:
        return parameter_server.RemoteStep(made_in, step_function)
    steps: dict[bool, Step] = {}
    is_training_step = step_function == self.train_step

    def run_steps(iterator: Any) -> Any:
        current = session.current() or Session(self, made_in.strategy, trains=is_training_step)
        if current.trains not in steps:
            steps[current.trains] = Step(current, step_function)
        logs = None
        with session.entered(current):
            for batch in itertools.islice(iterator, self.steps_per_execution):
                current.batches_done += is_training_step
                if is_training_step and current.batches_done <= current.batches_to_skip:
                    logs = {}
                else:
                    logs = steps[current.trains](current, data.as_tensors(batch), _static_rows(self, iterator))
        if logs is None:
            raise StopIteration
        return logs

    return run_steps


def _static_rows(model: Any, iterator: Any) -> int | str | None:
    """Keras traces a step for the dataset's shapes where it takes each batch inside the graph."""
    if not hasattr(iterator, "element_spec") or (KERAS_VERSION >= (3, 16) and model.steps_per_execution == 1):
        return AS_TRACED
    shape = getattr(tf.nest.flatten(iterator.element_spec)[0], "shape", None)
    return shape[0] if shape else None
