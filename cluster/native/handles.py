"""Tensor handles, and moving values between them and NumPy."""

import contextlib
import ctypes
import itertools
from typing import Any

import numpy as np

from cluster.forks import Runtime
from cluster.native.addresses import TensorId, address_of
from cluster.native.dtypes import Array, DType
from cluster.native.library import NativeError, api

# Past this, the copies that go into a request cost more than the RPC that they save.
_LIGHT_BYTES = 2**16
_HOST_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
_STRING_BYTES = 24


class Handle:
    """Owns one TFE_TensorHandle. A remote tensor is freed when its handle is."""

    _address: TensorId | None = None
    # A finalizer may run after Python has emptied this module.
    _runtime = Runtime

    def __init__(self, *pointer: int) -> None:
        """A subclass gives no pointer, and makes one if TensorFlow's client comes to need it."""
        # Two threads may each make one at once.
        self._pointers = [*pointer]
        self._delete = api.TFE_DeleteTensorHandle

    def __del__(self) -> None:
        # In a forked child, this would tell the task to free the parent's tensor.
        for pointer in () if self._runtime.is_inherited else self._pointers:
            self._delete(pointer)

    @property
    def pointer(self) -> int:
        if not self._pointers:
            self._pointers.append(self._make())
        return self._pointers[0]

    def _make(self) -> int:
        raise NotImplementedError

    def address(self, context: int) -> TensorId:
        """Of a tensor on a task."""
        self._address = self._address or address_of(context, self.pointer)
        return self._address

    def shape(self) -> tuple[int, ...]:
        pointer = self.pointer
        return tuple([api.TFE_TensorHandleDim(pointer, axis) for axis in range(api.TFE_TensorHandleNumDims(pointer))])

    def device(self) -> str | None:
        """None for this process's CPU, which TensorFlow reports under a name that a task may have too."""
        name: str = api.TFE_TensorHandleBackingDeviceName(self.pointer).decode()
        if name == _HOST_CPU:
            # Only a local handle has a size to tell.
            with contextlib.suppress(NativeError):
                api.TFE_TensorHandleDeviceMemorySize(self.pointer)
                return None
        return name

    def view(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        """The value of a handle in this process. Numbers share the handle's memory."""
        tensor = _HostTensor(api.TFE_TensorHandleResolve(self.pointer))
        if dtype is not DType.string:
            return tensor.array(dtype, shape)
        strings = np.empty(shape, dtype=object)
        strings.reshape(-1)[:] = [
            ctypes.string_at(api.TF_StringGetDataPointer(string), api.TF_StringGetSize(string))
            for string in tensor.strings(strings.size)
        ]
        return strings


class ArrayHandle(Handle):
    """A small array of numbers, which can travel inside the request that uses it."""

    def __init__(self, context: int, array: Array, dtype: DType) -> None:
        super().__init__()
        self.dtype = dtype
        self.array = np.array(array)
        self._context = context

    def _make(self) -> int:
        return _copy_in(self._context, self.array, self.dtype)

    def view(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        return self.array


def from_array(context: int, array: Array, dtype: DType) -> Handle:
    """A handle to a copy of `array` in this process."""
    if dtype.is_plain and array.nbytes <= _LIGHT_BYTES:
        return ArrayHandle(context, array, dtype)
    return Handle(_copy_in(context, array, dtype))


_lent: dict[int, Array] = {}
_loans = itertools.count(1)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _end_loan(_data: int, _size: int, loan: int, lent: dict[int, Array] = _lent) -> None:
    del lent[loan]


def lend_array(context: int, array: Array, dtype: DType) -> Handle:
    """A handle over the memory of a contiguous array. It can only be sent: a kernel may need it to be aligned."""
    _lent[loan := next(_loans)] = array
    sizes = (ctypes.c_int64 * array.ndim)(*array.shape)
    return Handle(
        api.TFE_NewTensorHandleFromDeviceMemory(
            context, b"CPU:0", dtype, sizes, array.ndim, array.ctypes.data, array.nbytes, _end_loan, loan
        )
    )


def _copy_in(context: int, array: Array, dtype: DType) -> int:
    sizes = (ctypes.c_int64 * array.ndim)(*array.shape)
    tensor = _HostTensor(api.TFE_AllocateHostTensor(context, dtype, sizes, array.ndim))
    if dtype is DType.string:
        for string, content in zip(tensor.strings(array.size), array.flat, strict=True):
            api.TF_StringCopy(string, content, len(content))
    else:
        np.copyto(tensor.array(dtype, array.shape), array)
    return int(api.TFE_NewTensorHandleFromTensor(context, tensor.pointer))


class _HostTensor:
    """Owns one TF_Tensor, and lives as long as any array over its memory."""

    def __init__(self, pointer: int) -> None:
        self.pointer = pointer
        self._delete = api.TF_DeleteTensor
        self.__array_interface__: dict[str, Any] = {}

    def __del__(self) -> None:
        self._delete(self.pointer)

    @property
    def data(self) -> int:
        """Not for an empty tensor, which has no buffer: TensorFlow would crash."""
        return int(api.TF_TensorData(self.pointer))

    def array(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        if 0 in shape:
            return np.empty(shape, dtype.numpy)
        self.__array_interface__ = {
            "version": 3,
            "data": (self.data, False),
            "shape": shape,
            "typestr": f"|V{dtype.numpy.itemsize}",
        }
        return np.asarray(self).view(dtype.numpy)

    def strings(self, count: int) -> range:
        return range(self.data, self.data + count * _STRING_BYTES, _STRING_BYTES) if count else range(0)
