"""TensorFlow's protocol buffers, without the seconds that importing one of its `_pb2` modules costs.

Each such module holds its file descriptor as one bytes literal, which goes into a private pool here.
"""

import ast
import functools
import re
import threading
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from cluster.installation import tensorflow_directory

# The classes are made at run time, so a type checker cannot know their fields.
Proto = Any

_FILES = {
    "AttrValue": "framework/attr_value",
    "ClusterDef": "protobuf/cluster",
    "ConfigProto": "protobuf/config",
    "FunctionDef": "framework/function",
    "FunctionDefLibrary": "framework/function",
    "GraphDef": "framework/graph",
    "NodeDef": "framework/node_def",
    "OpDef": "framework/op_def",
    "OpList": "framework/op_def",
    "ServerDef": "protobuf/tensorflow_server",
    "TensorProto": "framework/tensor",
}
# What is used of eager_service.proto and worker.proto, which have no module. Attribute values are at hand as bytes.
_EAGER_MESSAGES = {
    "Handle": ["int64 op_id 1", "int32 output_num 2", "string op_device 4"],
    "Attr": ["bytes key 1", "bytes value 2"],
    "Input": ["Handle remote_handle 1", "TensorProto tensor 2"],
    "Operation": ["int64 id 1", "string name 2", "Attr[] attrs 5", "string device 6", "Input[] op_inputs 10"],
    "QueueItem": ["Handle handle_to_decref 1", "Operation operation 2"],
    "EnqueueRequest": ["fixed64 context_id 1", "QueueItem[] queue 3"],
    "QueueResponse": ["TensorShapeProto[] shape 1", "TensorProto[] tensor 2"],
    "EnqueueResponse": ["QueueResponse[] queue_response 1"],
    "CloseContextRequest": ["fixed64 context_id 1", "fixed64 context_view_id 2"],
    "CleanupAllRequest": ["string[] container 1"],
    "RecvTensorRequest": ["uint64 step_id 1", "string key 2"],
}
_DESCRIPTOR_LITERAL = re.compile(r"AddSerializedFile\((b'.*')\)")
_pool = descriptor_pool.DescriptorPool()
_pool_lock = threading.Lock()


@functools.cache
def _add_file(name: str) -> None:
    if name.startswith("google/protobuf/"):
        module = __import__(name.removesuffix(".proto").replace("/", ".") + "_pb2", fromlist=["DESCRIPTOR"])
        serialized = module.DESCRIPTOR.serialized_pb
    else:
        relative = name.removeprefix("tensorflow/").removesuffix(".proto") + "_pb2.py"
        folder = "compiler" if name.startswith("xla/") else ""
        source = Path(tensorflow_directory(), folder, relative).read_text("utf-8")
        serialized = ast.literal_eval(_DESCRIPTOR_LITERAL.findall(source)[0])
    for dependency in descriptor_pb2.FileDescriptorProto.FromString(serialized).dependency:
        _add_file(dependency)
    _pool.AddSerializedFile(serialized)


@functools.cache
def _add_eager_messages() -> None:
    needed = [f"tensorflow/core/framework/{name}.proto" for name in ("tensor", "tensor_shape")]
    _add_file(needed[0])
    file: Proto = descriptor_pb2.FileDescriptorProto(name="eager", package="tensorflow.eager", dependency=needed)
    for message, fields in _EAGER_MESSAGES.items():
        add_field = file.message_type.add(name=message).field.add
        for kind, name, number in map(str.split, fields):
            element = kind.removesuffix("[]")
            typed = {"type": f"TYPE_{element.upper()}"} if element.islower() else {"type_name": element}
            add_field(
                name=name, number=int(number), label=f"LABEL_{'REPEATED' if '[' in kind else 'OPTIONAL'}", **typed
            )
    _pool.AddSerializedFile(file.SerializeToString())


@functools.cache
def message_class(name: str) -> Any:
    with _pool_lock:
        _add_eager_messages() if name.startswith("eager.") else _add_file(f"tensorflow/core/{_FILES[name]}.proto")
        return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"tensorflow.{name}"))


def new(message: str, /, **fields: object) -> Proto:
    return message_class(message)(**fields)


def parse(message: str, serialized: bytes) -> Proto:
    return message_class(message).FromString(serialized)
