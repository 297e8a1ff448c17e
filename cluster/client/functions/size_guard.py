"""Stops a function from sending 2 GiB between tasks, which would abort the sender, where no shape tells in advance."""

from collections.abc import Sequence

from cluster.client.functions.graph import output_types, task_of
from cluster.client.transport.transfer import MAX_BYTES
from cluster.native.dtypes import DType, to_array
from cluster.native.ops import encode_attr
from cluster.native.shapes import constant_attr
from cluster.protos import Proto


def guard(function: Proto, edge: str, dtype: DType, device: str) -> str:
    """An edge with the same value, which fails beside its producer if that value is too large to send."""
    producer = edge.partition(":")[0]
    stem = f"{producer}/size_guard_{len(function.node_def)}"

    def add(name: str, op: str, inputs: Sequence[str] = (), **attrs: bytes) -> None:
        node = function.node_def.add(name=f"{stem}/{name}", op=op, input=inputs, device=device)
        for key, value in attrs.items():
            node.attr[key].MergeFromString(value)
        if not device:
            node.attr["_class"].list.s.append(f"loc:@{producer}".encode())

    def constant(name: str, value: object, kind: DType) -> str:
        add(
            name,
            "Const",
            [f"^{producer}"],
            dtype=encode_attr("type", kind),
            value=constant_attr(*to_array(value, kind)),
        )
        return f"{stem}/{name}:output:0"

    own_type, int64 = encode_attr("type", dtype), encode_attr("type", DType.int64)
    limit = constant("limit", MAX_BYTES // dtype.numpy.itemsize, DType.int64)
    reason = constant(
        "reason", f"{producer} has 2 GiB or more, which TensorFlow cannot send between tasks", DType.string
    )
    add("size", "Size", [edge], T=own_type, out_type=int64)
    add("fits", "LessEqual", [f"{stem}/size:output:0", limit], T=int64)
    add("check", "Assert", [f"{stem}/fits:z:0", reason], T=encode_attr("list(type)", [DType.string]))
    add("value", "Identity", [edge, f"^{stem}/check"], T=own_type)
    return f"{stem}/value:output:0"


def guard_all(functions: Sequence[Proto]) -> None:
    """Guard each edge whose ends name different tasks."""
    library = {function.signature.name: function for function in functions}
    for function in functions:
        nodes, guarded = {node.name: node for node in function.node_def}, {}
        for node in list(nodes.values()):
            for position, edge in enumerate(node.input):
                producer = nodes.get(edge.partition(":")[0])
                if producer and producer.op != "Const" and task_of(producer.device) != task_of(node.device):
                    dtype = DType(output_types(producer, library).get(edge, DType.variant))
                    if not dtype.is_opaque and edge not in guarded:
                        guarded[edge] = guard(function, edge, dtype, producer.device)
                    node.input[position] = guarded.get(edge, edge)
