"""Has BackupAndRestore survive a kill at any moment, and resume to the weights of a run that was never stopped."""

from __future__ import annotations

import copy
import json
from typing import Any

import tensorflow as tf

from . import session
from .replacing import Function, replaces
from .session import Session

_BACKUP = "keras.callbacks:BackupAndRestore"
# A backup is made in the first folder. To rename that to the second commits it, and its files then move into place.
_WRITING, _WRITTEN = "writing", "written"
_PROGRESS, _FINISHED = "progress.json", "finished"
_files = tf.io.gfile


def _is_left_to_the_leader() -> bool:
    current = session.current()
    return bool(current and current.is_mirrored and not current.team.is_leader)


def _seeds(model: Any) -> list[Any]:
    """Keras saves no random state."""
    return [generator.state for layer in model._flatten_layers() for generator in layer._seed_generators]


@replaces(f"{_BACKUP}._save_model")
def _save(original: Function, self: Any) -> Any:
    if not (current := session.current()):
        return original(self)
    if _is_left_to_the_leader():
        return None
    if _files.exists(folder := _files.join(self.backup_dir, _WRITING)):
        _files.rmtree(folder)
    _files.makedirs(folder)
    aside = copy.copy(self)
    vars(aside).update({name: _files.join(folder, path.split("/")[-1]) for name, path in _paths(self).items()})
    original(aside)
    seeds = [seed.numpy().tolist() for seed in _seeds(self.model)]
    with _files.GFile(_files.join(folder, _PROGRESS), "w") as file:
        json.dump({"batches": current.batches_done, "seeds": seeds}, file)
    _files.rename(folder, _files.join(self.backup_dir, _WRITTEN))
    _move_into_place(self.backup_dir)
    return None


def _move_into_place(backup_folder: str) -> None:
    if _files.exists(folder := _files.join(backup_folder, _WRITTEN)):
        for name in _files.listdir(folder):
            _files.rename(_files.join(folder, name), _files.join(backup_folder, name), overwrite=True)
        _files.rmtree(folder)


@replaces(f"{_BACKUP}.on_train_begin")
def _restore(original: Function, self: Any, logs: Any = None) -> Any:
    if not (current := session.current()):
        return original(self, logs)
    if _is_left_to_the_leader():
        return None
    _delete_if_finished(self)
    _move_into_place(self.backup_dir)
    original(self, logs)
    if _files.exists(self._training_metadata_path) and _files.exists(path := _files.join(self.backup_dir, _PROGRESS)):
        with _files.GFile(path) as file:
            progress = json.load(file)
        for seed, value in zip(_seeds(self.model), progress["seeds"], strict=True):
            seed.assign(value)
        self._current_epoch = self.model._initial_epoch
        current.batches_to_skip = progress["batches"]
    return None


@replaces(f"{_BACKUP}.on_train_end")
def _delete(original: Function, self: Any, logs: Any = None) -> None:
    if _is_left_to_the_leader():
        return
    if session.current() and self.delete_checkpoint and _files.exists(self.backup_dir):
        # What is left of a backup that is half deleted must not be taken for one.
        with _files.GFile(_files.join(self.backup_dir, _FINISHED), "w") as file:
            file.write("")
        _delete_if_finished(self)
    original(self, logs)


def _delete_if_finished(callback: Any) -> None:
    if _files.exists(mark := _files.join(callback.backup_dir, _FINISHED)):
        for path in filter(_files.exists, [*_paths(callback).values(), mark]):
            _files.remove(path)


def _paths(callback: Any) -> dict[str, str]:
    return {name: path for name, path in vars(callback).items() if name.endswith("_path")}


def resume_together(current: Session) -> None:
    model = current.model
    is_built = bool(model.optimizer and model.optimizer.built)
    model._initial_epoch, current.batches_to_skip, is_built = current.team.follow(
        (model._initial_epoch, current.batches_to_skip, is_built)
    )
    if is_built and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    if model._initial_epoch:
        current.align()
        for _ in range(current.first_epoch, model._initial_epoch):
            _pass_over_an_epoch(current.training_data, model.steps_per_execution)


def _pass_over_an_epoch(epochs: Any, steps_per_execution: int) -> None:
    """So that shuffles and generators are where they were. A dataset that starts anew needs only to be started."""
    starts_anew = not epochs.steps_per_epoch and not type(epochs.data_adapter).__name__.startswith(("Gen", "PyData"))
    with epochs.catch_stop_iteration():
        for first_step, _, batches in epochs:
            if not (starts_anew and epochs.num_batches and first_step):
                for _ in range(steps_per_execution):
                    next(batches)
