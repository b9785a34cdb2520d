"""A robot's episodes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from . import _native
from ._arrays import floats, pack
from ._errors import InputError
from ._options import EpisodeOptions, Path
from ._results import Actions

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ._arrays import Packed

    Image: TypeAlias = Path | ArrayLike
    Images: TypeAlias = Image | Mapping[str, Image]


class Episode:
    """One attempt at a task: the history of frames, the noise, and the chunks that are being carried out.

    An image is uint8 [height, width, 3] in RGB at any size, or the path of a PNG or a JPEG. Give a dict of them by
    camera, or one for the policy's first camera. `Model.episode` starts one.
    """

    def __init__(
        self,
        model: _native.Model,
        instruction: str | None,
        goal: Images | None,
        options: EpisodeOptions,
    ) -> None:
        self._camera = model.first_camera()
        self._native = _native.Episode(model, instruction, self._packed(goal), options)

    def step(self, images: Images, proprio: ArrayLike | None = None) -> Actions:
        """Adds an observation to the history, and says what to do. A step that fails changes nothing."""
        return Actions(*self._native.step(self._packed(images), floats("proprio", proprio)))

    def prepare(self) -> None:
        """Does about half of the next step's work now, while the robot moves. It is optional, and changes no action."""
        self._native.prepare()

    def predict(
        self,
        frames: Sequence[Images],
        proprio: Sequence[ArrayLike] | None = None,
        *,
        timestep_pad_mask: ArrayLike | None = None,
    ) -> Actions:
        """A chunk for exactly these frames, oldest first, as Octo's `sample_actions` gives it. The history stays.

        `timestep_pad_mask` is false for each frame that only fills the window.
        """
        mask = [1.0] * len(frames) if timestep_pad_mask is None else floats("timestep_pad_mask", timestep_pad_mask)
        if len(mask) != len(frames):
            raise InputError(f"there are {len(frames)} frames, and timestep_pad_mask has {len(mask)}")
        states = [None] * len(frames) if proprio is None else proprio
        if len(states) != len(frames):
            raise InputError(f"there are {len(frames)} frames, and proprio for {len(states)}")
        window = [
            (self._packed(frame), floats("proprio", state), bool(is_real))
            for frame, state, is_real in zip(frames, states, mask, strict=True)
        ]
        return Actions(*self._native.predict(window))

    def reset(self, instruction: str | None = None, *, goal: Images | None = None) -> None:
        """Starts again as a new episode would. An unchanged instruction is not read again."""
        self._native.reset(instruction, self._packed(goal))

    def _packed(self, images: Images | None) -> dict[str, Path | Packed]:
        if images is None:
            return {}
        by_camera = images if isinstance(images, Mapping) else {self._camera: images}
        return {
            camera: image if isinstance(image, str | os.PathLike) else pack(f"the image for {camera}", image)
            for camera, image in by_camera.items()
        }
