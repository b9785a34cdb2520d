"""The hub models on this machine, in the cache that Hugging Face's own clients use too."""

from __future__ import annotations

import json
import pathlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native
from ._options import OpenOptions, for_opening
from ._results import build

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class CachedModel:
    """A repository in the cache."""

    name: str
    path: str
    bytes: int
    modified: int
    """When its newest file was written, in seconds since 1970."""
    revisions: list[str]


def cached_models() -> list[CachedModel]:
    """By name. Nothing is asked of the hub."""
    return [build(CachedModel, values) for values in json.loads(_native.cached_models())]


def pull(name: str, **options: Unpack[OpenOptions]) -> pathlib.Path:
    """Downloads all that a hub model needs to run offline, and returns its path in the cache."""
    return _native.pull(name, for_opening(options))


def remove_cached(*names: str) -> list[CachedModel]:
    """Deletes every revision of these models. If one is not there, or is being downloaded, none is deleted."""
    return [build(CachedModel, values) for values in json.loads(_native.remove_cached(names))]
