"""Lets any worker save a model, alone or with all the others to the same path."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from . import session
from .replacing import Function, replaces
from .team import strategy_of


@replaces(*(f"keras:Model.{name}" for name in ("save", "save_weights", "export")))
def _save_method(original: Function, self: Any, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
    return _save(original, self, filepath, *arguments, **keywords)


@replaces("keras.saving.save_model", "keras.models.save_model", "keras.saving.save_weights")
def _save(original: Function, model: Any, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
    current = session.current()
    saving = session.Session(model, current.strategy if current else strategy_of(model), trains=False)
    if not saving.is_mirrored:
        return original(model, filepath, *arguments, **keywords)
    with session.entered(saving):
        is_local = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
        may_overwrite = keywords.get("overwrite", True) and arguments[:1] != (False,)
        if not (is_local and may_overwrite and (path := Path(filepath).resolve()).parent.is_dir()):
            return original(model, filepath, *arguments, **keywords)
        # Written aside and renamed, so that no reader sees half a file, nor one that two have written.
        aside = path.with_name(f".{path.name}.{saving.strategy.extended._id_in_cluster}.writing")
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir()
        try:
            result = original(model, str(aside / Path(filepath).name), *arguments, **keywords)
            for written in sorted(aside.rglob("*")):
                relative = written.relative_to(aside)
                target = path if str(relative) == Path(filepath).name else Path(filepath).parent / relative
                if written.is_dir():
                    target.mkdir(exist_ok=True)
                else:
                    written.replace(target)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        return result
