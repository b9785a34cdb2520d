"""Writing and comparing checkpoints."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from . import _native
from ._checkpoint import Checkpoint, opened
from ._errors import InputError
from ._options import ConvertOptions, Path, for_opening
from ._results import Comparison, build

if TYPE_CHECKING:
    from typing_extensions import Unpack


def convert(model: Path | Checkpoint, out: Path, *, raw: bool = False, **options: Unpack[ConvertOptions]) -> None:
    """Writes a model for another framework, with its config and tokenizer. The output appears whole or not at all.

    With `raw`, it is one file of every stored tensor (safetensors, `.npz`, `.npy` or `.pth`), and only
    `params_only` and `force` apply.
    """
    keeps_state = (raw or options.get("to") in ("t5x", "orbax")) and not options.get("params_only")
    native = opened(model, optimizer_state=keeps_state)._native
    (native.export_raw if raw else native.convert)(out, options)


def diff(a: Path | Checkpoint, b: Path | Checkpoint, *, tolerance: float = 0.0) -> Comparison:
    """Compares two checkpoints, in any formats. A tensor may differ by `tolerance * max(1, max |a|)`."""
    if not tolerance >= 0:
        raise InputError("tolerance must be a number that is not negative")
    return build(Comparison, json.loads(opened(a)._native.diff(opened(b)._native, tolerance)))


def init(
    config: Path,
    out: Path,
    *,
    seed: int = 0,
    tokenizer: Path | None = None,
    overrides: Mapping[str, object] | None = None,
    **options: Unpack[ConvertOptions],
) -> None:
    """Writes a freshly initialised model, from a JSON config, a gin file or a manifest with shapes."""
    _native.init(config, out, seed, for_opening({"tokenizer": tokenizer, "overrides": overrides}), options)
