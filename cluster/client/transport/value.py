"""A computed tensor, and where it lives."""

import math
from typing import NamedTuple

from cluster.native.dtypes import DType
from cluster.native.handles import Handle
from cluster.topology.names import Device


class Value(NamedTuple):
    """`life` says which life of the device's task holds it."""

    handle: Handle
    dtype: DType
    shape: tuple[int, ...]
    device: Device
    life: int

    @property
    def byte_size(self) -> int:
        """Without the text of strings."""
        return math.prod(self.shape) * self.dtype.numpy.itemsize
