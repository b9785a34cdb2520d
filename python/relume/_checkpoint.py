"""A checkpoint as a lazy mapping."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from . import _native
from ._options import OpenOptions, Path, for_opening
from ._results import Report, TensorInfo, build

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack


class Checkpoint(Mapping[str, "NDArray[Any]"]):
    """Names to NumPy arrays, optimizer state included. `relume.open` makes one.

    Each look-up reads one tensor into an array of your own. What NumPy has no type for (bf16, 8-bit floats and
    quantised blocks) becomes float32, exactly. A manifest lists its names, and raises FileError for their data.

    It pickles as its path and its options, and can be used after a fork.
    """

    def __init__(self, path: Path, **options: Unpack[OpenOptions]) -> None:
        self._native = _native.Checkpoint(path, for_opening(options))
        self._path, self._options = anchored(path), options
        if tokenizer := options.get("tokenizer"):
            options["tokenizer"] = anchored(tokenizer)

    @cached_property
    def report(self) -> Report:
        """What it is, and what is missing to run it."""
        return build(Report, json.loads(self._native.report()))

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Each tensor's stored type and shape, for which no data is read."""

        def describe(values: dict[str, Any]) -> TensorInfo:
            return build(TensorInfo, values, shape=None if values["shape"] is None else tuple(values["shape"]))

        return MappingProxyType({values["name"]: describe(values) for values in json.loads(self._native.tensors())})

    def raw(self, name: str) -> NDArray[np.uint8]:
        """A tensor's elements or blocks as they are stored: flat bytes, in C order and without compression."""
        return self._native.read_bytes(self.tensors[name].name)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._native.read(self.tensors[name].name)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    # A mapping's own comparison would read everything. `relume.diff` compares checkpoints.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Callable[[], Checkpoint], tuple[()]]:
        # A run may have saved a newer step by the time that this is opened again.
        options = self._options.copy()
        if self.report.steps:
            options["step"] = self.report.step
        return partial(Checkpoint, self._path, **options), ()

    def __repr__(self) -> str:
        report = self.report
        return f"<relume.Checkpoint {report.path!r}: {report.format}, {report.family}, {len(self)} tensors>"


def open(path: Path, **options: Unpack[OpenOptions]) -> Checkpoint:
    """Opens a file, a folder or a Hugging Face "owner/name", and reads only its metadata.

    One that cannot run still opens: its `report` says why.
    """
    return Checkpoint(path, **options)


def opened(model: Path | Checkpoint, *, optimizer_state: bool = False) -> Checkpoint:
    return model if isinstance(model, Checkpoint) else Checkpoint(model, optimizer_state=optimizer_state)


def anchored(path: Path) -> str:
    """The same for a process in another folder. A hub name stays as it is."""
    return os.path.abspath(path) if os.path.lexists(path) else os.fspath(path)
