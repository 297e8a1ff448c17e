"""After `fit` every worker has the whole of each metric, so to read one must not add them up, as TensorFlow would.

Each variable is therefore replaced by this worker's copy, unless a loop of the script's own uses the metric too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from .replacing import Function, replaces


def _variables(model: Any) -> Iterator[Any]:
    return (variable for metric in model.metrics for variable in metric.variables)


def use_own_copies(model: Any) -> None:
    for variable in _variables(model):
        if isinstance(variable._value, tf.distribute.DistributedValues):
            variable._distributed, variable._value = variable._value, variable._value._primary


def give_back_those_of_the_script(model: Any) -> None:
    for variable in _variables(model):
        if getattr(variable, "_is_the_scripts", False):
            _give_back(variable)


def _give_back(variable: Any) -> None:
    if (distributed := vars(variable).pop("_distributed", None)) is not None:
        # In the sum, only the leader's may count.
        if distributed.distribute_strategy.extended._id_in_cluster and variable.aggregation == "sum":
            with tf.init_scope():
                variable._value.assign(tf.zeros_like(variable._value))
        variable._value = distributed


@replaces("keras.src.backend:Variable._direct_assign")
def _notice_the_scripts_loop(original: Function, self: Any, value: Any) -> None:
    if self.synchronization == "on_read" and tf.distribute.has_strategy() and tf.distribute.get_replica_context():
        self._is_the_scripts = True
        _give_back(self)
    original(self, value)
