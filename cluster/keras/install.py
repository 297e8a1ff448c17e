"""Puts the fixes in place, or else a refusal."""

from __future__ import annotations

from typing import Any

import keras

from .messages import KerasError
from .replacing import KERAS_VERSION, Function, in_place_of, replace_all
from .team import strategy_of

OLDEST, NEWEST = (3, 12), (3, 16)
# On Keras itself, since this package may be loaded under two names.
_MARK = "_has_tfcluster_fixes"


def once() -> None:
    if getattr(keras.Model, _MARK, False):
        return
    setattr(keras.Model, _MARK, True)
    try:
        if not OLDEST <= KERAS_VERSION <= NEWEST:
            raise LookupError("they were checked on {}.{} to {}.{}".format(*OLDEST, *NEWEST))
        from . import backup, callbacks, layers, saving, trainer  # noqa: F401 - each registers its replacements

        replace_all()
    except (LookupError, ImportError) as reason:
        _refuse(f"tfcluster's fixes do not fit Keras {keras.__version__}: {reason}")


def _refuse(reason: str) -> None:
    def refuse(original: Function, model: Any, *arguments: Any, **keywords: Any) -> Any:
        if strategy_of(model):
            raise KerasError(
                f"Keras 3 cannot train across workers by itself, and {reason}. "
                "Install another Keras, or install tf_keras and set TF_USE_LEGACY_KERAS=1."
            )
        return original(model, *arguments, **keywords)

    for name in ("fit", "train_on_batch"):
        setattr(keras.Model, name, in_place_of(getattr(keras.Model, name), refuse))
