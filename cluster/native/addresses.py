"""Translates between a handle and the numbers by which a task knows its tensor."""

import ctypes
import functools
from typing import NamedTuple

from cluster.native import abi
from cluster.native.dtypes import DType

_SYMBOLS = {
    "find_device": "_ZNK10tensorflow12EagerContext18FindDeviceFromNameEPKcPPNS_6DeviceE",
    "device_of": "_ZNK10tensorflow12TensorHandle15DeviceOrHostCPUERKNS_12EagerContextE",
    "address_of": "_ZNK10tensorflow12TensorHandle13RemoteAddressEPKNS_6DeviceEbPlPi",
    "borrow": "_ZN10tensorflow12TensorHandle22CreateLazyRemoteHandleEliNS_8DataTypeEPNS_6DeviceEbPNS_12EagerContextE",
    "set_shape": "_ZN10tensorflow12TensorHandle14SetRemoteShapeERKNS_11TensorShapeEPKNS_6DeviceEm",
    "new_shape": "_ZN10tensorflow15TensorShapeBaseINS_11TensorShapeEEC1Ev",
    "add_dimension": "_ZN10tensorflow15TensorShapeBaseINS_11TensorShapeEE6AddDimEl",
    "clear_shape": "_ZN10tensorflow14TensorShapeRep5ClearEv",
}
_SHAPE_WORDS = 3


class TensorId(NamedTuple):
    op_id: int
    output: int


@functools.cache
def are_available() -> bool:
    return abi.offers(_SYMBOLS.values())


def address_of(context: int, handle: int) -> TensorId:
    op_id, output = ctypes.c_int64(), ctypes.c_int32()
    device = abi.call(_SYMBOLS["device_of"], handle, context)
    abi.call_checked(_SYMBOLS["address_of"], handle, device, True, ctypes.byref(op_id), ctypes.byref(output))
    return TensorId(op_id.value, output.value)


def borrow(context: int, address: TensorId, dtype: DType, sizes: tuple[int, ...], device_name: str) -> int:
    """A TFE_TensorHandle that does not free its tensor."""
    device, shape = abi.WORD(), (abi.WORD * _SHAPE_WORDS)()
    abi.call_checked(_SYMBOLS["find_device"], context, device_name.encode(), ctypes.byref(device))
    abi.call(_SYMBOLS["new_shape"], shape)
    for size in sizes:
        abi.call(_SYMBOLS["add_dimension"], shape, size)
    handle = abi.call(_SYMBOLS["borrow"], *address, dtype, device, False, context)
    abi.call_checked(_SYMBOLS["set_shape"], handle, shape, device, 0)
    abi.call(_SYMBOLS["clear_shape"], shape)
    return handle
