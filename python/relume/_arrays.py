"""NumPy's arrays, to and from the native half. NumPy is imported late, as the command has no use for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ._errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    Floats: TypeAlias = NDArray[np.float32]
    Packed: TypeAlias = tuple[str, Sequence[int], NDArray[np.uint8]]


def pack(name: str, values: ArrayLike, *, keep_bfloat16: bool = False) -> Packed:
    """The type's name, the shape, and the bytes in C order."""
    import numpy as np

    array = np.asarray(values)
    if array.dtype.name == "bfloat16":
        if keep_bfloat16:
            return "bf16", array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {array.dtype}; give floats, integers or booleans")
    dtype = "bool" if array.dtype.kind == "b" else f"{array.dtype.kind}{8 * array.dtype.itemsize}"
    return dtype, array.shape, np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


def unpack(dtype: str, shape: Sequence[int], flat: NDArray[Any]) -> NDArray[Any]:
    return flat.view("?" if dtype == "bool" else f"<{dtype[0]}{int(dtype[1:]) // 8}").reshape(shape)


def floats(name: str, values: ArrayLike | None) -> list[float]:
    import numpy as np

    array = np.asarray(() if values is None else values, np.float32)
    if array.ndim != 1:
        raise InputError(f"{name} has the shape {array.shape}, and must have one axis")
    return [float(value) for value in array]


def normalized(rows: Floats) -> Floats:
    import numpy as np

    rows /= np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), np.finfo(np.float32).tiny)
    return rows
