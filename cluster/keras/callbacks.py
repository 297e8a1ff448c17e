"""Keeps the workers together around the callbacks, and has each log written once."""

from __future__ import annotations

import os
from typing import Any

import keras

from . import backup
from .replacing import Function, replaces
from .session import Session, fitting_together

_CALLBACKS = "keras.callbacks:CallbackList"


def _destination(callback: Any) -> str | None:
    if isinstance(callback, keras.callbacks.CSVLogger):
        return os.path.abspath(str(callback.filename))
    if isinstance(callback, keras.callbacks.TensorBoard):
        return os.path.abspath(str(callback.log_dir))
    return f"{callback.root}{callback.path}" if isinstance(callback, keras.callbacks.RemoteMonitor) else None


@replaces(f"{_CALLBACKS}.on_train_begin")
def _begin(original: Function, self: Any, logs: Any = None) -> None:
    if session := fitting_together(self.model):
        _leave_shared_logs_to_one(self, session)
        watches_batches = any(not type(one).__module__.startswith("keras.") for one in self.callbacks)
        watches_batches |= any(isinstance(one, keras.callbacks.LambdaCallback) for one in self.callbacks)
        session.may_stop_at_any_batch = session.team.any("the start of fit", watches_batches and not self._async_train)
    original(self, logs)
    if session:
        backup.resume_together(session)


def _leave_shared_logs_to_one(callbacks: Any, session: Session) -> None:
    destinations = session.team.collect("the start of fit", list(map(_destination, callbacks.callbacks)))
    taken = {path for paths in destinations[: session.team.rank] for path in paths if path}
    callbacks.callbacks = [one for one in callbacks.callbacks if _destination(one) not in taken]


@replaces(f"{_CALLBACKS}.on_epoch_begin")
def _begin_epoch(original: Function, self: Any, epoch: int, logs: Any = None) -> None:
    original(self, epoch, logs)
    if session := fitting_together(self.model):
        # A callback may have changed the weights or the learning rate on the leader alone.
        session.needs_aligning, session.batches_done = True, 0


@replaces(f"{_CALLBACKS}.on_train_batch_end")
def _end_batch(original: Function, self: Any, batch: int, logs: Any = None) -> None:
    session = fitting_together(self.model)
    if session and session.batches_done <= session.batches_to_skip:
        return
    original(self, batch, logs)
    if session and session.may_stop_at_any_batch:
        self.model.stop_training = session.team.any("the end of a batch", self.model.stop_training)


@replaces(f"{_CALLBACKS}.on_epoch_end")
def _end_epoch(original: Function, self: Any, epoch: int, logs: Any = None) -> None:
    if session := fitting_together(self.model):
        session.batches_done = session.batches_to_skip = 0
    original(self, epoch, logs)
    if session:
        self.model.stop_training = session.team.any(f"the end of epoch {epoch + 1}", self.model.stop_training)


@replaces(f"{_CALLBACKS}.on_train_end")
def _end(original: Function, self: Any, logs: Any = None) -> None:
    original(self, logs)
    # This also waits until every log is complete.
    if session := fitting_together(self.model):
        session.align()
