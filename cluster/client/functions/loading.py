"""Reads functions that were defined elsewhere."""

import contextlib
import os
from typing import Any

from cluster import protos
from cluster.client.functions.graph import FunctionGraph
from cluster.client.functions.size_guard import guard_all
from cluster.client.values.arguments import Literal, Operand
from cluster.errors import ConfigError
from cluster.native.dtypes import DType, to_array
from cluster.native.ops import IN_PLACE_OPS


def load_graph(source: Any) -> tuple[FunctionGraph, list[Operand]]:
    """From a FunctionDef (a proto, bytes, text or a file), or from a concrete `tf.function`."""
    if hasattr(source, "captured_inputs"):
        return _from_concrete_function(source)
    if hasattr(source, "get_concrete_function"):
        raise ConfigError("pass the tf.function's get_concrete_function(...), which fixes its argument types")
    if hasattr(source, "SerializeToString"):
        source = source.SerializeToString()
    elif isinstance(source, os.PathLike) or (isinstance(source, str) and "{" not in source):
        try:
            with open(source, "rb") as file:
                source = file.read()
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read the function: {error}") from None
    return _graph(_parse(source.encode() if isinstance(source, str) else source)), []


def _graph(main: protos.Proto, *library: protos.Proto) -> FunctionGraph:
    for function in (main, *library):
        _copy_before_changes_in_place(function)
    guard_all([main, *library])
    return FunctionGraph(main, library)


def _copy_before_changes_in_place(function: protos.Proto) -> None:
    for node in [node for node in function.node_def if node.op in IN_PLACE_OPS and node.input]:
        copy = function.node_def.add(name=f"{node.name}/copy", op="DeepCopy", input=node.input[:1], device=node.device)
        copy.attr["T"].CopyFrom(node.attr["T"])
        node.input[0] = f"{copy.name}:y:0"


def _parse(content: bytes) -> protos.Proto:
    from google.protobuf import message, text_format

    with contextlib.suppress(message.DecodeError):
        if (function := protos.parse("FunctionDef", content)).signature.name:
            return function
    try:
        function = text_format.Parse(content.decode("utf-8-sig"), protos.new("FunctionDef"))
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise ConfigError(f"not a FunctionDef, in binary or in text: {error}") from None
    if not function.signature.name:
        raise ConfigError("not a FunctionDef: it has no signature with a name")
    return function


def _from_concrete_function(function: Any) -> tuple[FunctionGraph, list[Operand]]:
    captured: list[Operand] = []
    for tensor in function.captured_inputs:
        if (dtype := DType.parse(tensor.dtype)).is_opaque:
            raise ConfigError(
                "the tf.function captures a tf.Variable or another resource of this process; "
                "make it an argument, or use attach_tensorflow()"
            )
        captured.append(Literal(*to_array(tensor.numpy(), dtype)))
    definitions = [function.function_def, *function.graph.as_graph_def().library.function]
    main, *library = (protos.parse("FunctionDef", definition.SerializeToString()) for definition in definitions)
    return _graph(main, *library), captured
