"""Chooses, for each op of one call, between a task's courier and TensorFlow's client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cluster.client.transport.connection import Connection
from cluster.client.transport.courier import Courier
from cluster.native.dtypes import OPAQUE
from cluster.native.handles import Handle
from cluster.native.ops import BoundOp
from cluster.topology.names import Device, TaskName


class Dispatch(NamedTuple):
    """`couriers` has the tasks for which this call may take the short way."""

    connection: Connection
    couriers: Mapping[TaskName, Courier]

    @property
    def home(self) -> Device:
        return Device(self.connection.settings.name)

    def courier_to(self, device: Device) -> Courier | None:
        return self.couriers.get(device.task) if device.unit == "CPU:0" else None

    def courier_for(self, op: BoundOp, device: Device) -> Courier | None:
        # TensorFlow's client notes what a resource holds, for functions to use, and frees a lock without delay.
        return self.courier_to(device) if OPAQUE.isdisjoint(op.outputs) else None

    def execute(self, op: BoundOp, device: Device, inputs: Sequence[Handle]) -> list[Handle]:
        if courier := self.courier_for(op, device):
            return courier.execute(op, inputs)
        return self.connection.context.execute(op.type, device.path, inputs, op.attrs, len(op.outputs))
