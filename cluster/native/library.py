"""Loads TensorFlow's C library and gives each function its signature."""

import builtins
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from cluster.errors import Code, StartError
from cluster.installation import tensorflow_directory

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_HEAD_START_SECONDS = 0.005
_C_TYPES: dict[str, Any] = {
    "v": None,
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
    "b": ctypes.c_bool,
    "i": ctypes.c_int,
    "l": ctypes.c_int64,
    "z": ctypes.c_size_t,
}


class Output(ctypes.Structure):
    _fields_ = (("operation", ctypes.c_void_p), ("index", ctypes.c_int))


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("length", ctypes.c_size_t))


_C_TYPES["o"] = Output

# The result, a colon, then the arguments. A final "!" is a TF_Status, which is supplied and checked for the caller.
_SIGNATURES = {
    "TF_Version": "s:",
    "TF_NewStatus": "p:",
    "TF_DeleteStatus": "v:p",
    "TF_SetStatus": "v:pis",
    "TF_GetCode": "i:p",
    "TF_Message": "s:p",
    "TF_NewBuffer": "p:",
    "TF_DeleteBuffer": "v:p",
    "TF_NewSessionOptions": "p:",
    "TF_NewServer": "p:sz!",
    "TF_ServerStart": "v:p!",
    "TF_DeleteTensor": "v:p",
    "TF_TensorData": "p:p",
    "TF_StringCopy": "v:psz",
    "TF_StringGetDataPointer": "p:p",
    "TF_StringGetSize": "z:p",
    "TF_GetAllOpList": "p:",
    "TF_OpIsStateful": "i:s!",
    "TF_NewGraph": "p:",
    "TF_DeleteGraph": "v:p",
    "TF_GraphGetOpDef": "v:psp!",
    "TF_NewOperation": "p:pss",
    "TF_AddInput": "v:po",
    "TF_AddInputList": "v:ppi",
    "TF_SetAttrValueProto": "v:pssz!",
    "TF_FinishOperation": "p:p!",
    "TF_GraphGetTensorNumDims": "i:po!",
    "TF_GraphGetTensorShape": "v:popi!",
    "TF_DeviceListCount": "i:p",
    "TF_DeviceListName": "s:pi!",
    "TF_DeviceListIncarnation": "l:pi!",
    "TF_DeleteDeviceList": "v:p",
    "TF_NewKernelBuilder": "p:ssppp",
    "TF_KernelBuilder_Label": "v:ps",
    "TF_RegisterKernelBuilder": "v:sp!",
    "TF_OpKernelConstruction_Failure": "v:pp",
    "TFE_NewContextOptions": "p:",
    "TFE_DeleteContextOptions": "v:p",
    "TFE_ContextOptionsSetConfig": "v:psz!",
    "TFE_ContextOptionsSetDevicePlacementPolicy": "v:pi",
    "TFE_NewContext": "p:p!",
    "TFE_ContextSetServerDef": "v:pisz!",
    "TFE_ContextUpdateServerDef": "v:pisz!",
    "TFE_GetContextId": "z:p",
    "TFE_ContextCheckAlive": "b:ps!",
    "TFE_ContextListDevices": "p:p!",
    "TFE_ContextAddFunction": "v:pp!",
    "TFE_ContextAddFunctionDef": "v:psz!",
    "TFE_ContextRemoveFunction": "v:ps!",
    "TFE_ContextSetExecutorForThread": "v:pp",
    "TFE_NewExecutor": "p:bbi",
    "TFE_DeleteExecutor": "v:p",
    "TFE_ExecutorClearError": "v:p",
    "TFE_ExecutorWaitForAllPendingNodes": "v:p!",
    "TFE_NewCancellationManager": "p:",
    "TFE_CancellationManagerStartCancel": "v:p",
    "TFE_DeleteCancellationManager": "v:p",
    "TFE_NewOp": "p:ps!",
    "TFE_DeleteOp": "v:p",
    "TFE_OpSetDevice": "v:ps!",
    "TFE_OpAddInput": "v:pp!",
    "TFE_OpSetAttrValueProto": "v:pssz!",
    "TFE_OpSetCancellationManager": "v:pp!",
    "TFE_Execute": "v:ppp!",
    "TFE_AllocateHostTensor": "p:pipi!",
    "TFE_NewTensorHandleFromTensor": "p:pp!",
    "TFE_NewTensorHandleFromDeviceMemory": "p:psipipzpp!",
    "TFE_CreatePackedTensorHandle": "p:ppp!",
    "TFE_DeleteTensorHandle": "v:p",
    "TFE_TensorHandleNumDims": "i:p!",
    "TFE_TensorHandleDim": "l:pi!",
    "TFE_TensorHandleBackingDeviceName": "s:p!",
    "TFE_TensorHandleDeviceMemorySize": "z:p!",
    "TFE_TensorHandleCopyToDevice": "p:pps!",
    "TFE_TensorHandleResolve": "p:p!",
}


class NativeError(Exception):
    """A TF_Status that is not OK. The layers above turn it into an error that names a task."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


@contextlib.contextmanager
def _c_stderr_muted() -> Iterator[None]:
    """TensorFlow logs oneDNN's banner while it loads, before any log level applies.

    Only C's `stderr` is swapped, not the descriptor, so what other Python threads write meanwhile is not lost.
    """
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p.in_dll(libc, "stderr")
    usual = stream.value
    try:
        # Never closed, since another thread may still be writing to it.
        stream.value = libc.fopen(os.devnull.encode(), b"we") or usual
        yield
    finally:
        stream.value = usual


_loading = threading.Lock()
# A child forked in the middle would have half a library, and a lock that nobody releases.
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def load() -> ctypes.CDLL:
    """The library. Loading starts no thread and makes no device, so a process may fork afterwards."""
    with _loading:
        return _load()


@functools.cache
def _load() -> ctypes.CDLL:
    path = os.path.join(tensorflow_directory(), "libtensorflow_cc.so.2")
    # ctypes would bind all 100,000 symbols now, which makes loading 60% slower, and would hold the GIL.
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    # A client logs errors for routine events, such as a task leaving. Real ones reach the caller as exceptions.
    os.putenv(_LOG_LEVEL, level := os.environ.get(_LOG_LEVEL, "3"))
    try:
        with contextlib.nullcontext() if level == "0" else _c_stderr_muted():
            return ctypes.CDLL(path, handle=dlopen(os.fsencode(path), os.RTLD_LAZY))
    except OSError as error:
        raise StartError(f"TensorFlow's library does not load: {error}") from None
    finally:
        if _LOG_LEVEL not in os.environ:
            os.unsetenv(_LOG_LEVEL)


class _Status:
    def __init__(self) -> None:
        self.pointer = api.TF_NewStatus()
        self._delete = api.TF_DeleteStatus

    def __del__(self) -> None:
        self._delete(self.pointer)


class _PerThread(threading.local):
    @functools.cached_property
    def status(self) -> _Status:
        return _Status()


_thread = _PerThread()


def checked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Supplies the last argument, a TF_Status, and raises unless it is left OK."""
    get_code = api.TF_GetCode

    def call(*arguments: object) -> Any:
        status = _thread.status.pointer
        result = function(*arguments, status)
        if number := get_code(status):
            message = api.TF_Message(status).decode(errors="replace")
            # Some functions leave the status alone when they succeed.
            api.TF_SetStatus(status, 0, b"")
            raise NativeError(Code.from_number(number), message)
        return result

    return call


class _Api:
    """Binds each function on first use. Every call releases the GIL."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        result, arguments = _SIGNATURES[name].split(":")
        function = load()[name]
        function.restype = _C_TYPES[result]
        function.argtypes = [_C_TYPES[letter] for letter in arguments.replace("!", "p")]
        bound = checked(function) if arguments.endswith("!") else function
        setattr(self, name, bound)
        return bound


api = _Api()


def take_buffer(buffer: int) -> bytes:
    """The content of a TF_Buffer, which is then freed."""
    fields = _Buffer.from_address(buffer)
    content = ctypes.string_at(fields.data, fields.length)
    api.TF_DeleteBuffer(buffer)
    return content


def warm_up() -> None:
    """Build the op registry, which every process would otherwise do during its first op."""
    api.TF_OpIsStateful(b"NoOp")


def warm_up_matmul() -> None:
    """Have oneDNN compile its matrix kernels, which costs each forked task 15 ms and 4 MB if left to it."""
    if hasattr(load(), "dnnl_sgemm"):
        size, one = ctypes.c_int64(4), ctypes.c_float(1)
        factor, product = (ctypes.c_float * 16)(), (ctypes.c_float * 16)()
        plain = ctypes.c_char(b"N")
        load().dnnl_sgemm(plain, plain, size, size, size, one, factor, size, factor, size, one, product, size)


def import_tensorflow() -> None:
    """`import tensorflow`, and the set-up that each forked program would otherwise repeat."""
    import numpy  # noqa: F401

    # The value that TensorFlow's own import sets before it loads the library.
    os.environ.setdefault(_LOG_LEVEL, "1")
    loader, plain_import = threading.Thread(target=warm_up), builtins.__import__

    def import_and_start_loading(name: str, *arguments: Any, **keywords: Any) -> Any:
        """ml_dtypes computes for longer than the library takes to load, with the GIL held and the loader free.

        Its import of NumPy's C API is the one moment at which that has begun and Python still runs.
        """
        if name.endswith("._multiarray_umath") and not loader.ident:
            loader.start()
            time.sleep(_HEAD_START_SECONDS)
        return plain_import(name, *arguments, **keywords)

    builtins.__import__ = import_and_start_loading
    try:
        import ml_dtypes  # noqa: F401
    finally:
        builtins.__import__ = plain_import
    if loader.ident:
        loader.join()
    warm_up()
    __import__("tensorflow")
