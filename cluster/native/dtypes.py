"""TensorFlow's element types, and the conversion of Python values to them."""

import builtins
import enum
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cluster.errors import CallError, unknown

type Array = NDArray[Any]


class DType(enum.IntEnum):
    """The values are those of TensorFlow's DataType enum."""

    float32 = 1
    float64 = 2
    int32 = 3
    uint8 = 4
    int16 = 5
    int8 = 6
    string = 7
    complex64 = 8
    int64 = 9
    bool = 10
    qint8 = 11
    quint8 = 12
    qint32 = 13
    bfloat16 = 14
    qint16 = 15
    quint16 = 16
    uint16 = 17
    complex128 = 18
    float16 = 19
    resource = 20
    variant = 21
    uint32 = 22
    uint64 = 23
    float8_e5m2 = 24
    float8_e4m3fn = 25
    int4 = 29
    uint4 = 30

    @classmethod
    def parse(cls, value: Any) -> DType:
        """From a name in any letter case, a NumPy dtype or type, a Python type, or a `tf.DType`."""
        if isinstance(value, DType):
            return value
        if hasattr(value, "as_datatype_enum"):
            return cls(value.as_datatype_enum)
        if isinstance(value, np.dtype):
            return _from_numpy(value)
        if isinstance(value, type) and issubclass(value, np.generic):
            return _from_numpy(np.dtype(value))
        name = str(value.__name__ if isinstance(value, type) else value).strip().lower()
        for prefix in ("tf.", "np.", "dt_"):
            name = name.removeprefix(prefix)
        try:
            return cls[_ALIASES.get(name, name)]
        except KeyError:
            raise CallError(unknown("dtype", value, cls.__members__)) from None

    @property
    def numpy(self) -> np.dtype[Any]:
        return _to_numpy(self)

    @property
    def epsilon(self) -> float:
        """The step from 1 to the next value of a floating-point type."""
        if self not in _FROM_ML_DTYPES:
            return float(np.finfo(self.numpy).eps)
        import ml_dtypes

        return float(ml_dtypes.finfo(self.numpy).eps)

    @property
    def is_opaque(self) -> builtins.bool:
        return self in OPAQUE

    @property
    def is_plain(self) -> builtins.bool:
        """Numbers that every op for reshaping and slicing takes."""
        return self in _PLAIN


OPAQUE = frozenset((DType.resource, DType.variant))
_FROM_ML_DTYPES = {DType.bfloat16, DType.float8_e5m2, DType.float8_e4m3fn, DType.int4, DType.uint4}
_QUANTIZED = {dtype for dtype in DType if dtype.name.startswith("q")}
_PLAIN = set(DType) - OPAQUE - _QUANTIZED - _FROM_ML_DTYPES - {DType.string} | {DType.bfloat16}
_RAGGED = "the value is ragged: its rows differ in length or depth"
_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "int": "int32",
    "complex": "complex128",
    "boolean": "bool",
    "str": "string",
    "bytes": "string",
}


@functools.cache
def _to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype is DType.string or dtype.is_opaque:
        return np.dtype(object)
    if dtype in _QUANTIZED:
        return np.dtype(dtype.name[1:])
    if dtype not in _FROM_ML_DTYPES:
        return np.dtype(dtype.name)
    import ml_dtypes

    scalar_type: type[np.generic] = getattr(ml_dtypes, dtype.name)
    return np.dtype(scalar_type)


@functools.lru_cache(maxsize=256)
def _from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.kind in "OSUT":
        return DType.string
    if dtype.name not in DType.__members__:
        raise CallError(f"TensorFlow has no type for NumPy's {dtype.name}")
    return DType[dtype.name]


def to_array(value: Any, dtype: DType | None = None) -> tuple[Array, DType]:
    """`value` as an array. Without `dtype`, Python numbers get the type that `tf.constant` gives them."""
    if not isinstance(value, np.ndarray | np.generic) and hasattr(value, "__dlpack__"):
        value = value if hasattr(value, "__array__") else np.from_dlpack(value)
    if isinstance(first := _first_element(value), str | bytes):
        return _to_strings(value, dtype), DType.string
    try:
        array = np.asarray(value)
    except ValueError:
        raise CallError(_RAGGED) from None
    if array.dtype.kind in "OSUT" or dtype is DType.string:
        return _to_strings(value, dtype), DType.string
    from_python = not hasattr(first, "dtype")
    if from_python and array.dtype.kind == "f" and dtype and dtype.numpy.kind in "iu":
        # NumPy makes floats of a list that mixes small integers with ones past 2**63, and loses digits.
        array = np.array(value, dtype=object)
    if array.dtype == np.float64 and (dtype is DType.float32 or (from_python and dtype is None)) and _is_modest(array):
        return array.astype(np.float32), DType.float32
    if dtype is None:
        dtype = _python_default(array) if from_python else _from_numpy(array.dtype)
    return _cast(array, dtype), dtype


def _first_element(value: Any) -> Any:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def _is_modest(array: Array) -> bool:
    """A quick way to see that a few floats are all far from overflowing a float32."""
    return array.size <= 256 and math.hypot(*array.flat) < 1e38


def _python_default(array: Array) -> DType:
    if array.dtype.kind == "i":
        return DType.int32 if (array.astype(np.int32) == array).all() else DType.int64
    if array.dtype.kind == "f":
        too_large = np.isfinite(array) & (np.abs(array) > np.finfo(np.float32).max)
        return DType.float64 if too_large.any() else DType.float32
    return _from_numpy(array.dtype)


def _cast(array: Array, dtype: DType) -> Array:
    if dtype.is_opaque:
        raise CallError(f"a {dtype.name} cannot be made from a value")
    if array.dtype == dtype.numpy:
        return array
    if array.dtype.kind == "c" and dtype.numpy.kind != "c":
        raise CallError(f"a complex value does not fit {dtype.name}")
    try:
        with np.errstate(all="ignore"):
            cast = array.astype(dtype.numpy)
    except OverflowError, ValueError:
        raise CallError(f"the value does not fit {dtype.name}") from None
    rounds = "float" in dtype.name or "complex" in dtype.name
    lost = np.isfinite(array) & ~np.isfinite(cast) if rounds else cast != array
    if lost.any():
        raise CallError(f"{array[lost].flat[0]} does not fit {dtype.name}")
    return cast


def _to_strings(value: Any, dtype: DType | None) -> Array:
    # An array of objects keeps the trailing NULs that NumPy's own string types drop.
    strings = np.array(value, dtype=object)
    for position, element in np.ndenumerate(strings):
        if isinstance(element, int) and not -(2**63) <= element < 2**64:
            raise CallError(f"{element} does not fit any integer type")
        if isinstance(element, list | tuple):
            raise CallError(_RAGGED)
        if not isinstance(element, str | bytes):
            raise CallError(f"a tensor holds only numbers or only strings; found {element!r:.80}")
        if dtype not in (None, DType.string):
            raise CallError(f"the text {element!r:.80} does not fit {dtype.name}")
        strings[position] = element.encode(errors="surrogateescape") if isinstance(element, str) else bytes(element)
    return strings


def byte_size(array: Array) -> int:
    return sum(map(len, array.flat)) if array.dtype == object else array.nbytes


def fill_tensor_proto(proto: Any, array: Array, dtype: DType) -> None:
    proto.dtype = dtype
    fill_shape_proto(proto.tensor_shape, array.shape)
    if dtype is DType.string:
        proto.string_val.extend(array.flat)
    else:
        proto.tensor_content = array.tobytes()


def fill_shape_proto(proto: Any, shape: tuple[int | None, ...] | None) -> None:
    proto.SetInParent()
    proto.unknown_rank = shape is None
    for size in shape or ():
        proto.dim.add(size=-1 if size is None else size)
