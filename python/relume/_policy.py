"""A robot's episodes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._arrays import floats, pack
from ._errors import InputError
from ._options import EpisodeOptions, Path
from ._results import Actions

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ._arrays import Floats, Packed

    Image: TypeAlias = Path | ArrayLike
    Images: TypeAlias = Image | Mapping[str, Image]
    Proprio: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
    PackedImages: TypeAlias = dict[str, Path | Packed]


class Inputs:
    """What a policy takes, and how the native half is given it."""

    def __init__(self, model: _native.Model) -> None:
        interface = json.loads(model.policy_interface())
        self.cameras: list[str] = [camera["name"] for camera in interface["cameras"]]
        self.proprio: dict[str, int] = {part["name"]: part["length"] for part in interface["proprio_parts"]}

    def images(self, images: Images | None) -> PackedImages:
        if images is None:
            return {}
        by_camera = images if isinstance(images, Mapping) else {next(iter(self.cameras), "primary"): images}
        return {
            camera: image if isinstance(image, str | os.PathLike) else pack(f"the image for {camera}", image)
            for camera, image in by_camera.items()
        }

    def frame(
        self, images: Images | None, proprio: Proprio | None, is_real: bool = True
    ) -> tuple[PackedImages, list[float], bool]:
        if not isinstance(proprio, Mapping):
            return self.images(images), floats("proprio", proprio), is_real
        parts = {name: floats(name, part) for name, part in proprio.items()}
        if (lengths := {name: len(part) for name, part in parts.items()}) != self.proprio:
            raise InputError(f"the policy's proprio has the parts and lengths {self.proprio}, and not {lengths}")
        return self.images(images), [number for name in self.proprio for number in parts[name]], is_real


class Episode:
    """One attempt at a task: the history of frames, the noise, and the chunks that are being carried out.

    An image is uint8 [height, width, 3] in RGB at any size, floats [height, width] for a depth camera, or the path of
    a PNG or a JPEG. Give a dict of them by camera, or one for the policy's first camera. Proprioception is one list of
    numbers, or a dict of its parts. `Model.episode` starts one.
    """

    def __init__(
        self,
        model: _native.Model,
        instruction: str | None,
        goal: Images | None,
        options: EpisodeOptions,
    ) -> None:
        self._inputs = Inputs(model)
        self._native = _native.Episode(model, (instruction, self._inputs.images(goal)), options)

    def step(self, images: Images, proprio: Proprio | None = None) -> Actions:
        """Adds an observation to the history, and says what to do. A step that fails changes nothing."""
        return Actions(*self._native.step(self._inputs.frame(images, proprio)))

    def prepare(self) -> None:
        """Does about half of the next step's work now, while the robot moves. It is optional, and changes no action."""
        self._native.prepare()

    def predict(
        self,
        frames: Sequence[Images],
        proprio: Sequence[Proprio] | None = None,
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
            self._inputs.frame(frame, state, bool(is_real))
            for frame, state, is_real in zip(frames, states, mask, strict=True)
        ]
        return Actions(*self._native.predict(window))

    def sample(self, count: int) -> Floats:
        """[count, horizon, dim]: several chunks for the frames of the last `step` or `predict`.

        Only the head runs again, and the episode goes on as it would have. They are Octo's for `sample_shape=(count,)`
        and the key of the last chunk, so asking twice gives the same.
        """
        return self._native.sample(max(count, 0))

    def reset(self, instruction: str | None = None, *, goal: Images | None = None) -> None:
        """Starts again as a new episode would. An unchanged instruction is not read again."""
        self._native.reset((instruction, self._inputs.images(goal)))


class EpisodeBatch:
    """An episode for each of several environments, which step together. `Model.episodes` starts them.

    Inputs are an `Episode`'s with a first axis for the environments, as a Gymnasium vector environment gives them: an
    array, a list, or a dict of those. Environment i acts exactly as an episode with the seed `seed + i` would.
    """

    def __init__(
        self,
        model: _native.Model,
        instructions: Sequence[str | None] | None,
        goals: Images | Sequence[Images | None] | None,
        options: EpisodeOptions,
    ) -> None:
        if isinstance(instructions, str):
            raise InputError("give a list with an instruction for each environment")
        self._inputs = Inputs(model)
        count = len(_unbatched("goals", goals) if instructions is None else instructions)
        if count == 0:
            raise InputError("there are no environments; give an instruction or a goal for each")
        texts = [None] * count if instructions is None else instructions
        self._tasks = list(zip(texts, map(self._inputs.images, _each("goals", goals, count)), strict=True))
        self._native = _native.EpisodeBatch(model, self._tasks, options)

    def __len__(self) -> int:
        return len(self._tasks)

    def step(self, images: Images | Sequence[Images], proprio: Proprio | Sequence[Proprio] | None = None) -> Actions:
        """One control step: `next` is [environments, dim], and `chunk` [environments, steps, dim].

        If an observation does not suit the policy, no environment steps. Under `execute`, environments that were reset
        apart are at different places in their chunks, and each `chunk` is cut to the shortest.
        """
        import numpy as np

        pairs = zip(_each("images", images, len(self)), _each("proprio", proprio, len(self)), strict=True)
        results = self._native.step([self._inputs.frame(*pair) for pair in pairs])
        steps = min(len(chunk) for _, chunk in results)
        return Actions(np.stack([action for action, _ in results]), np.stack([chunk[:steps] for _, chunk in results]))

    def sample(self, count: int) -> Floats:
        """[environments, count, horizon, dim]: each environment's `Episode.sample`."""
        import numpy as np

        return np.stack(self._native.sample(max(count, 0)))

    def reset(self, index: int, instruction: str | None = None, *, goal: Images | None = None) -> None:
        """Starts one environment again, on its last task unless another is given."""
        if not 0 <= index < len(self):
            raise InputError(f"there are {len(self)} environments, and none is number {index}")
        is_same = instruction is None and goal is None
        task = self._tasks[index] if is_same else (instruction, self._inputs.images(goal))
        self._native.reset(index, task)
        self._tasks[index] = task


def _unbatched(name: str, batch: object) -> list[Any]:
    """The entries along the first axis. A dict of batches becomes a list of dicts."""
    if batch is None:
        return []
    if isinstance(batch, Mapping):
        parts = {key: _unbatched(key, part) for key, part in batch.items()}
        if len({len(part) for part in parts.values()}) > 1:
            raise InputError(f"the parts of {name} are for different numbers of environments")
        return [dict(zip(parts, entries, strict=True)) for entries in zip(*parts.values(), strict=True)]
    if isinstance(batch, str | os.PathLike):
        raise InputError(f"{name} is one path; give a list with one for each environment")
    if not isinstance(batch, Iterable):
        raise InputError(f"{name} is {batch!r:.80}; give a list with an entry for each environment")
    return list(batch)


def _each(name: str, batch: object, count: int) -> list[Any]:
    entries = [None] * count if batch is None else _unbatched(name, batch)
    if len(entries) != count:
        raise InputError(f"there are {count} environments, and {name} for {len(entries)}")
    return entries
