"""Pictures as an ncnn graph's blobs, and back."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from . import _native
from ._arrays import floats, pack
from ._options import Path

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from ._arrays import Floats

Channels = Literal["rgb", "bgr", "grey"]


def prepare_image(
    image: Path | ArrayLike,
    *,
    resize: int | tuple[int, int] | None = None,
    channels: Channels = "rgb",
    mean: float | Sequence[float] = 0.0,
    norm: float | Sequence[float] = 1.0,
) -> Floats:
    """`(pixel - mean) * norm` of [channels, height, width], exactly as `relume forward` makes it.

    `image` is a PNG or JPEG file, or uint8 RGB of [height, width, 3]. `resize` is (width, height), or one side.
    """
    source = image if isinstance(image, (str, os.PathLike)) else pack("the image", image)
    size = (resize, resize) if isinstance(resize, int) else resize
    return _native.prepare_image(source, {"resize": size, **_scaling(channels, mean, norm)})


def restore_image(
    blob: ArrayLike,
    *,
    channels: Channels = "rgb",
    mean: float | Sequence[float] = 0.0,
    norm: float | Sequence[float] = 1.0,
) -> NDArray[np.uint8]:
    """Undoes `prepare_image` for an output of 1 or 3 channels: grey [height, width], or RGB [height, width, 3]."""
    pixels = _native.restore_image(pack("the blob", blob), _scaling(channels, mean, norm))
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def _scaling(channels: Channels, mean: float | Sequence[float], norm: float | Sequence[float]) -> dict[str, object]:
    import numpy as np

    return {
        "channels": channels,
        "mean": floats("mean", np.atleast_1d(mean)),
        "norm": floats("norm", np.atleast_1d(norm)),
    }
