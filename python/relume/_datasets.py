"""Robot datasets, and a policy's error on them."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from . import _native
from ._checkpoint import Checkpoint, anchored, opened
from ._options import DatasetKeys, EvalOptions, LoadOptions, Path
from ._results import build

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._arrays import Floats


@dataclass(frozen=True)
class DatasetReport:
    """What a dataset holds, and whether a policy can learn from it."""

    path: str
    format: str
    """Either "rlds" or "lerobot"."""
    version: str
    name: str | None
    robot: str | None
    fps: float | None
    episodes: int
    frames: int
    splits: dict[str, list[int]]
    """Each split's first episode, and the one after its last."""
    keys: dict[str, dict[str, Any]]
    """Each key's `dtype`, and the `shape` of one step."""
    matching: dict[str, Any] | None
    """The cameras, the action, the instructions and the statistics that training would use."""
    notes: list[str]
    problems: list[str]
    """What keeps a policy from learning from it, as sentences."""


class Dataset:
    """An RLDS or a LeRobot dataset, as a sequence of episodes. Each is read when it is asked for.

    An episode is a dict by key. Numbers and pictures are arrays whose first axis is the steps, and texts are lists.
    What belongs to the whole episode has no such axis.

    It pickles as its path.
    """

    def __init__(self, path: Path) -> None:
        self._native = _native.Dataset(path)
        self._path = anchored(path)

    @property
    def keys(self) -> list[str]:
        """Those that can be read. A LeRobot dataset's instruction is "task"."""
        return self._native.keys()

    def report(self, **options: Unpack[DatasetKeys]) -> DatasetReport:
        """Reads and checks every episode, without decoding pictures, as `relume inspect` does."""
        return build(DatasetReport, json.loads(self._native.report(options)))

    def read(self, episode: int, keys: Sequence[str] | None = None) -> dict[str, Any]:
        """These keys of an episode, or all. The end of a key will do, and the result has the whole one."""
        number = operator.index(episode)
        if not -len(self) <= number < len(self):
            raise IndexError(f"the dataset has {len(self)} episodes, and no episode {number}")
        return dict(self._native.read(number % len(self), self.keys if keys is None else keys))

    def __getitem__(self, episode: int) -> dict[str, Any]:
        return self.read(episode)

    def __len__(self) -> int:
        return self._native.episodes()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.read, range(len(self)))

    def __reduce__(self) -> tuple[Callable[[Path], Dataset], tuple[Path]]:
        return Dataset, (self._path,)

    def __repr__(self) -> str:
        return f"<relume.Dataset {os.fspath(self._path)!r}: {len(self)} episodes>"


@dataclass(frozen=True)
class NumberError:
    """The error of one number of the action, in the dataset's units."""

    name: str
    mae: float
    rmse: float
    baseline_rmse: float
    """That of always giving the dataset's mean."""


@dataclass(frozen=True)
class Replay:
    """One held-out episode. Each array is [steps, numbers]."""

    episode: int
    demonstrated: Floats
    predicted: Floats


@dataclass(frozen=True)
class ActionErrors:
    """How far a policy's actions are from the demonstrated ones."""

    rows: int
    """The steps that were compared."""
    episodes: int
    mse: float
    """The mean squared error of the normalised action, summed over its numbers."""
    baseline_mse: float
    """The same for a policy that always gives the dataset's mean action."""
    actions: list[NumberError]
    replays: list[Replay] = field(repr=False, compare=False)
    _errors: _native.Errors = field(repr=False, compare=False)

    def plot(self, path: Path, *, force: bool = False) -> None:
        """Draws the first four episodes to an SVG file, the policy against the demonstration."""
        self._errors.plot(path, force)


def evaluate_policy(model: Path | Checkpoint, data: Path, **options: Unpack[EvalOptions]) -> ActionErrors:
    """Runs a policy on the held-out episodes of a dataset, whose keys are read as in the policy's training."""
    loading = {name: value for name, value in options.items() if name in LoadOptions.__optional_keys__}
    own = {name: value for name, value in options.items() if name not in loading}
    errors = _native.Errors(opened(model)._native, data, loading, own)
    values = json.loads(errors.summary())
    actions = [build(NumberError, number) for number in values["actions"]]
    replays = [Replay(*replay) for replay in errors.replays()]
    return build(ActionErrors, values, actions=actions, replays=replays, _errors=errors)


def _offer_ffmpeg() -> None:
    """Names the FFmpeg in imageio-ffmpeg's wheel. That package's own look-up runs it, which would slow the import."""
    spec = find_spec("imageio_ffmpeg")
    folder = spec and spec.origin and os.path.join(os.path.dirname(spec.origin), "binaries")
    if folder and os.path.isdir(folder):
        for name in os.listdir(folder):
            if name.startswith("ffmpeg"):
                _native.set_bundled_ffmpeg(os.path.join(folder, name))


_offer_ffmpeg()
