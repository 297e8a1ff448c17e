"""Passes a client's work to the engine that is current on the calling thread."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cluster.client.calls.options import Options
from cluster.client.engines.engine import BaseEngine, Engine
from cluster.client.values.arguments import bind_call, flatten, place
from cluster.client.values.node import Node
from cluster.native.ops import IN_PLACE_OPS, bind, makes_named_resource
from cluster.topology.names import Device


class _ThreadTrace(threading.local):
    engine: Engine | None = None


class Dispatcher:
    """A client shares it with its tensors, variables and functions. `base` changes when it moves to another cluster."""

    def __init__(self, base: BaseEngine, options: Options, cluster: object = None) -> None:
        self.base = base
        # Only so that it stays up for as long as any of them is in use.
        self.cluster = cluster
        self.options = options
        self._trace = _ThreadTrace()

    @property
    def engine(self) -> Engine:
        return self._trace.engine or self.base

    @contextlib.contextmanager
    def tracing(self, trace: Engine) -> Iterator[None]:
        outer, self._trace.engine = self._trace.engine, trace
        try:
            yield
        finally:
            self._trace.engine = outer

    def op(
        self,
        op_type: str,
        inputs: Sequence[Any],
        device: Device | None,
        attrs: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Sequence[Node]:
        if makes_named_resource(op_type) and not (attrs and attrs.get("shared_name")):
            attrs = {**(attrs or {}), **self.base.private_name()}
        op, operands = bind_call(op_type, inputs, attrs)
        if op_type in IN_PLACE_OPS:
            device = place(op, flatten(operands), device, self.base.name)
            copy = self.engine.apply(bind("DeepCopy", op.inputs[:1]), operands[:1], device, None)
            operands = [*copy, *operands[1:]]
        return self.engine.apply(op, operands, device, name)
