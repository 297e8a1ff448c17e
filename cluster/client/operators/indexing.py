"""Indexing: by integers, slices, None and `...`, and by arrays or tensors of integers or booleans."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.client.operators.builder import Builder, shape_of
from cluster.client.values.node import Node
from cluster.errors import CallError
from cluster.native.dtypes import Array, DType

type Sizes = Sequence[int | None]
_WHOLE = slice(None)
# Past any size, and far from overflowing in TensorFlow's sums.
_FAR = 2**48


def take(op: Builder, node: Node, key: Sequence[Any]) -> Node:
    """Tensors in the key are nodes."""
    parts, is_picked = _expand(op, key, shape_of(node))
    if not is_picked:
        return _slice(op, node, parts)
    # Beside an array, an integer counts as one too.
    axes = [axis for axis, part in enumerate(_without_gaps(parts)) if _picks(part)]
    sliced = _slice(op, node, [_WHOLE if _picks(part) else part for part in parts])
    rest = [axis for axis in range(len(shape_of(sliced))) if axis not in axes]
    sliced = transpose(op, sliced, [*axes, *rest])
    picked = _gather(op, sliced, len(axes), _coordinates(op, sliced, list(filter(_picks, parts))))
    # The new axes take the place of those that were picked from, unless those lay apart.
    places = [place for place, part in enumerate(parts) if _picks(part)]
    before = axes[0] if places[-1] - places[0] < len(places) else 0
    order = list(range(len(shape_of(picked))))
    new = len(order) - len(rest)
    return transpose(op, picked, [*order[new : new + before], *order[:new], *order[new + before :]])


def assign(op: Builder, variable: Node, current: Node, key: Sequence[Any], value: Any) -> None:
    parts, _ = _expand(op, key, shape_of(current))
    if any(isinstance(part, np.ndarray | Node) and _shape(part) for part in parts):
        raise CallError("a variable is assigned by integers and slices; for a list, use the op ResourceScatterNdUpdate")
    fitted = op("BroadcastTo", value, op("Shape", _slice(op, current, parts), out_type=DType.int64))
    bounds, masks = _bounds(op, parts)
    op.several("ResourceStridedSliceAssign", variable, *bounds, fitted, **masks)


def transpose(op: Builder, node: Node, order: Sequence[int]) -> Node:
    return node if list(order) == sorted(order) else op("Transpose", node, list(order))


def _picks(part: Any) -> bool:
    return isinstance(part, int | np.ndarray | Node)


def _without_gaps(parts: Sequence[Any]) -> list[Any]:
    return [part for part in parts if part is not Ellipsis]


def _expand(op: Builder, key: Sequence[Any], sizes: Sizes) -> tuple[list[Any], bool]:
    """A part for each axis, old or new, and whether any is an array. A `...` that stands for no axis stays in."""
    key = [_read(part) for part in key]
    spare = len(sizes) - sum(map(_axes_used, key))
    if (gaps := sum(part is Ellipsis for part in key)) > 1:
        raise IndexError("an index can have only one '...'")
    if spare < 0:
        raise IndexError(f"too many indices: the tensor has {len(sizes)} dimensions, and got {len(sizes) - spare}")
    parts: list[Any] = []
    axis = 0
    if not gaps:
        key += [_WHOLE] * spare
    for part in key:
        used = spare if part is Ellipsis else _axes_used(part)
        own, axis = sizes[axis : axis + used], axis + used
        if part is Ellipsis:
            parts += [_WHOLE] * spare or [Ellipsis]
        elif _is_mask(part):
            parts += _positions(op, part, own)
        else:
            if isinstance(part, int | np.ndarray) and own[0] is not None:
                _check_bounds(part, axis - 1, own[0])
            parts.append(part)
    return parts, any(isinstance(part, np.ndarray | Node) for part in parts)


def _check_bounds(indices: int | Array, axis: int, size: int) -> None:
    if (outside := np.extract((indices < -size) | (indices >= size), indices)).size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")


def _read(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    if not isinstance(part, Node):
        part = np.zeros(0, np.int64) if isinstance(part, list | tuple) and not part else np.asarray(part)
    if _kind(part) not in "iub" or (_is_mask(part) and not _shape(part)):
        raise IndexError("an index is an integer, a slice, '...', None, or an array of integers or booleans")
    return part.astype(np.int64) if isinstance(part, np.ndarray) and not _is_mask(part) else part


def _kind(part: Node | Array) -> str:
    return (part.element_type.numpy if isinstance(part, Node) else part.dtype).kind


def _shape(part: Node | Array) -> Sizes:
    return shape_of(part) if isinstance(part, Node) else part.shape


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray | Node) and _kind(part) == "b"


def _axes_used(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return len(_shape(part)) if _is_mask(part) else 1


def _positions(op: Builder, mask: Node | Array, sizes: Sizes) -> Sequence[Node | Array]:
    if any(None not in pair and pair[0] != pair[1] for pair in zip(_shape(mask), sizes, strict=True)):
        raise IndexError(f"a mask of shape {_shape(mask)} does not match the axes of sizes {tuple(sizes)}")
    if isinstance(mask, Node):
        return op.several("Unpack", op("Where", mask), num=len(sizes), axis=1)
    return np.nonzero(mask)


def _gather(op: Builder, node: Node, depth: int, coordinates: Node) -> Node:
    if 0 not in shape_of(node)[depth:]:
        return op("GatherNd", node, coordinates)
    # GatherNd refuses an empty tensor, even where the result is empty too.
    outer, inner = (op("Shape", one, out_type=DType.int64) for one in (coordinates, node))
    return op(
        "Reshape", node, op("ConcatV2", [_slice(op, outer, [slice(-1)]), _slice(op, inner, [slice(depth, None)])], 0)
    )


def _coordinates(op: Builder, node: Node, indices: Sequence[Any]) -> Node:
    """Into the first axes of `node`: broadcast against each other, counted from the start, and side by side."""
    columns = [op.cast(one, DType.int64) if isinstance(one, Node) else np.asarray(one, np.int64) for one in indices]
    if len(columns) > 1:
        zeros = functools.reduce(functools.partial(op, "AddV2"), [op("ZerosLike", column) for column in columns])
        columns = [op("AddV2", column, zeros) for column in columns]
    given = op("Pack", columns, axis=-1)
    sizes = _slice(op, op("Shape", node, out_type=DType.int64), [slice(len(columns))])
    return op("SelectV2", op("Less", given, 0), op("AddV2", given, sizes), given)


def _slice(op: Builder, node: Node, parts: Sequence[Any]) -> Node:
    if all(part is Ellipsis or (isinstance(part, slice) and part == _WHOLE) for part in parts):
        return node
    bounds, masks = _bounds(op, parts)
    return op("StridedSlice", node, *bounds, **masks)


def _bounds(op: Builder, parts: Sequence[Any]) -> tuple[list[Node | Array], dict[str, int]]:
    """The inputs and the attributes of StridedSlice."""
    masks = dict.fromkeys(("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    rows: list[tuple[Any, Any, Any]] = []
    for place, part in enumerate(_without_gaps(parts)):
        if isinstance(part, slice):
            masks["begin_mask"] |= (part.start is None) << place
            masks["end_mask"] |= (part.stop is None) << place
            rows.append((_bound(op, part.start, 0), _bound(op, part.stop, 0), _bound(op, part.step, 1)))
            if rows[-1][2] == 0:
                raise CallError("a slice's step cannot be zero")
        else:
            masks["new_axis_mask" if part is None else "shrink_axis_mask"] |= 1 << place
            # TensorFlow works out the end of such an axis by itself.
            rows.append((_bound(op, part, 0), 0, 1))
    columns = [[row[column] for row in rows] for column in range(3)]
    return [
        op("Pack", column) if any(isinstance(bound, Node) for bound in column) else np.array(column, np.int64)
        for column in columns
    ], masks


def _bound(op: Builder, bound: Any, default: int) -> Node | int:
    if isinstance(bound, Node):
        if _kind(bound) not in "iu" or shape_of(bound):
            raise TypeError("the bounds of a slice are integers")
        return op.cast(bound, DType.int64)
    return default if bound is None else max(-_FAR, min(operator.index(bound), _FAR))
