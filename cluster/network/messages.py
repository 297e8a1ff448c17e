"""Reads the little that the proxy must know from a request, without parsing tensors."""

import re

from cluster.topology.names import TaskName, tasks_mentioned

_CONTEXT_ID_BYTES = 9
_QUEUE_ITEM = re.compile(rb"\x1a([\x80-\xff]{0,9}[\x00-\x7f])(.)", re.DOTALL)
# The field numbers of a QueueItem.
_DROP_HANDLE = 1
_WORK = (2, 3, 7)
# Those of a RecvTensorResponse and a TensorProto, and protobuf's wire type for both.
_TENSOR, _CONTENT, _HAS_LENGTH = 1, 4, 2
_RENDEZVOUS_KEY = re.compile(rb";[0-9a-f]{16};(/job:\w+/replica:0/task:\d+)")


def _queue_item(method: str, request: bytes) -> int | None:
    """What a request is for. Handles may be freed ahead of that."""
    kind, position = None, _CONTEXT_ID_BYTES
    while (
        method.endswith("Enqueue") and kind in (None, _DROP_HANDLE) and (item := _QUEUE_ITEM.match(request, position))
    ):
        # An item that frees a handle is short enough for its length to be one byte.
        kind, position = item[2][0] >> 3, item.end(1) + item[1][0]
    return kind


def drops_handle(method: str, request: bytes) -> bool:
    return _queue_item(method, request) == _DROP_HANDLE


def is_housekeeping(method: str, request: bytes) -> bool:
    """Freeing handles and registering functions happen at moments that users do not choose."""
    confirms_registration = method == "StreamingEnqueue" and b"\x12\x09Timestamp" in request[:64]
    return confirms_registration or _queue_item(method, request) not in (None, *_WORK)


def context_id(path: str, request: bytes) -> int | None:
    """The client's context, which eager requests begin with."""
    return int.from_bytes(request[1:9], "little") if "EagerService" in path and request[:1] == b"\x09" else None


def updated_context_id(method: str, request: bytes) -> int | None:
    """An update ends with its context's id and its view's, each a tag and eight bytes."""
    return int.from_bytes(request[-17:-9], "little") if method == "UpdateContext" else None


def receiver(method: str, request: bytes) -> TaskName | None:
    match = _RENDEZVOUS_KEY.search(request) if method == "RecvTensor" else None
    return tasks_mentioned(match[1].decode())[0] if match else None


def tensor_bytes(method: str, response: bytes) -> int | None:
    """The size of the tensor in the answer to a transfer. That of strings includes their framing."""
    if method != "RecvTensor" or not (tensor := _field(memoryview(response), _TENSOR)):
        return None
    return len(_field(tensor, _CONTENT) or tensor)


def _field(message: memoryview, number: int) -> memoryview | None:
    """One that has a length, without a copy. These messages have only those and varints."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        value, position = _varint(message, position)
        if tag == number << 3 | _HAS_LENGTH:
            return message[position : position + value]
        position += value if tag & 7 == _HAS_LENGTH else 0
    return None


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    end = next((at for at in range(start, len(message)) if message[at] < 0x80), len(message)) + 1
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(message[start:end])), end
