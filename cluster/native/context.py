"""An eager context. Any method here may block for as long as a task does not answer."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cluster.native import function_table
from cluster.native.handles import Handle
from cluster.native.library import api
from cluster.native.ops import Attrs
from cluster.native.settings import failing_fast

_EXPLICIT_PLACEMENT, _SILENT_PLACEMENT = 0, 2
# With any other value, tasks drop the variables of a client that has been idle for that long.
_KEEP_ALIVE_FOREVER = 0


class Cancellation:
    __slots__ = ("_delete", "pointer")

    def __init__(self) -> None:
        self.pointer = api.TFE_NewCancellationManager()
        self._delete = api.TFE_DeleteCancellationManager

    def __del__(self) -> None:
        self._delete(self.pointer)

    def cancel(self) -> None:
        api.TFE_CancellationManagerStartCancel(self.pointer)


class _Executor:
    """Makes this thread's calls inside the block wait for each answer.

    A new one each time: an old one remembers errors, and after a remote function would wait on every task.
    """

    __slots__ = ("_context", "_pointer")

    def __init__(self, context: int) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._pointer = api.TFE_NewExecutor(False, False, 0)
        api.TFE_ContextSetExecutorForThread(self._context, self._pointer)

    def __exit__(self, *_: object) -> None:
        api.TFE_DeleteExecutor(self._pointer)


class Context:
    """Never deleted: it owns a server, which TensorFlow cannot stop.

    Requests are not pipelined as they are by default. So an error belongs to the call that caused it, no call
    overtakes an earlier one, and a blocked call delays no other and can be cancelled.
    """

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        self._thread = threading.local()

    @classmethod
    def create(cls, config: bytes, explicit_placement: bool) -> Context:
        options = api.TFE_NewContextOptions()
        try:
            api.TFE_ContextOptionsSetConfig(options, config, len(config))
            policy = _EXPLICIT_PLACEMENT if explicit_placement else _SILENT_PLACEMENT
            api.TFE_ContextOptionsSetDevicePlacementPolicy(options, policy)
            return cls(api.TFE_NewContext(options))
        finally:
            api.TFE_DeleteContextOptions(options)

    @contextmanager
    def _streaming(self) -> Iterator[int]:
        """Send this thread's requests down each task's ordered stream, without waiting for answers."""
        if not hasattr(self._thread, "executor"):
            # Never deleted, since an answer may come back to it at any time.
            self._thread.executor = api.TFE_NewExecutor(False, True, 0)
        api.TFE_ContextSetExecutorForThread(self.pointer, self._thread.executor)
        try:
            yield self._thread.executor
        finally:
            api.TFE_ExecutorClearError(self._thread.executor)
            with _Executor(self.pointer):
                pass

    @property
    def id(self) -> int:
        """What tasks know this context by; 0 until it has a ServerDef."""
        return int(api.TFE_GetContextId(self.pointer))

    def set_server_def(self, server_def: bytes) -> None:
        """Only once for a context: a second call leaks a server and makes old handles crash."""
        with failing_fast(), function_table.reserving(), _Executor(self.pointer):
            api.TFE_ContextSetServerDef(self.pointer, _KEEP_ALIVE_FOREVER, server_def, len(server_def))

    def update_server_def(self, server_def: bytes) -> None:
        with failing_fast(), function_table.reserving(), _Executor(self.pointer):
            api.TFE_ContextUpdateServerDef(self.pointer, _KEEP_ALIVE_FOREVER, server_def, len(server_def))

    def is_alive(self, task_path: str) -> bool:
        return bool(api.TFE_ContextCheckAlive(self.pointer, task_path.encode()))

    def devices(self) -> dict[str, int]:
        """The incarnation of each device, by full name."""
        devices = api.TFE_ContextListDevices(self.pointer)
        try:
            return {
                api.TF_DeviceListName(devices, index).decode(): api.TF_DeviceListIncarnation(devices, index)
                for index in range(api.TF_DeviceListCount(devices))
            }
        finally:
            api.TF_DeleteDeviceList(devices)

    def add_function(self, function_def: bytes) -> None:
        """Tells every task, without waiting: a paused one must not hold up the rest."""
        with self._streaming():
            api.TFE_ContextAddFunctionDef(self.pointer, function_def, len(function_def))

    def flush_stream(self, device: str) -> None:
        """Wait until the device's task has dealt with all that was streamed to it."""
        with self._streaming() as executor:
            self._execute("Timestamp", device, (), (), 1, None)
            api.TFE_ExecutorWaitForAllPendingNodes(executor)

    def remove_function(self, name: str) -> None:
        with self._streaming():
            api.TFE_ContextRemoveFunction(self.pointer, name.encode())

    def pack(self, handles: Sequence[Handle]) -> Handle:
        pointers = (ctypes.c_void_p * len(handles))(*(handle.pointer for handle in handles))
        count = ctypes.c_int(len(handles))
        return Handle(api.TFE_CreatePackedTensorHandle(self.pointer, pointers, ctypes.byref(count)))

    def copy(self, handle: Handle, device: str) -> Handle:
        with _Executor(self.pointer):
            return Handle(api.TFE_TensorHandleCopyToDevice(handle.pointer, self.pointer, device.encode()))

    def execute(
        self,
        op_or_function: str,
        device: str,
        inputs: Sequence[Handle],
        attrs: Attrs,
        output_count: int,
        cancellation: Cancellation | None = None,
    ) -> list[Handle]:
        with _Executor(self.pointer):
            return self._execute(op_or_function, device, inputs, attrs, output_count, cancellation)

    def _execute(
        self,
        op_or_function: str,
        device: str,
        inputs: Sequence[Handle],
        attrs: Attrs,
        output_count: int,
        cancellation: Cancellation | None,
    ) -> list[Handle]:
        op = api.TFE_NewOp(self.pointer, op_or_function.encode())
        try:
            api.TFE_OpSetDevice(op, device.encode())
            # Attributes come first, which stops TensorFlow from inferring them again from flattened lists.
            for name, value in attrs:
                api.TFE_OpSetAttrValueProto(op, name, value, len(value))
            for handle in inputs:
                api.TFE_OpAddInput(op, handle.pointer)
            if cancellation:
                api.TFE_OpSetCancellationManager(op, cancellation.pointer)
            outputs = (ctypes.c_void_p * output_count)()
            api.TFE_Execute(op, outputs, ctypes.byref(ctypes.c_int(output_count)))
            return [Handle(pointer or 0) for pointer in outputs]
        finally:
            api.TFE_DeleteOp(op)
