"""Writing and comparing checkpoints."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._arrays import pack
from ._checkpoint import Checkpoint, opened
from ._errors import InputError
from ._options import ConvertOptions, Path, for_opening
from ._results import Comparison, build

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from typing_extensions import Unpack


def convert(
    model: Path | Checkpoint,
    out: Path,
    *,
    raw: bool = False,
    only: str | Sequence[str] = (),
    **options: Unpack[ConvertOptions],
) -> None:
    """Writes a model for another framework, with its config and tokenizer. The output appears whole or not at all.

    With `raw`, it is the stored tensors under their own names, as `save` writes them: all, or `only` those that match
    a pattern such as "encoder.*". `quantize` and `shard_size` do not apply then.
    """
    if only and not raw:
        raise InputError("only picks stored tensors, and needs raw=True")
    keeps_state = (raw or options.get("to") in ("t5x", "orbax")) and not options.get("params_only")
    native = opened(model, optimizer_state=keeps_state)._native
    if raw:
        native.export_raw(out, {**options, "only": [only] if isinstance(only, str) else only})
    else:
        native.convert(out, options)


def save(
    arrays: Mapping[Any, Any],
    out: Path,
    *,
    to: Literal["orbax"] | None = None,
    dtype: Literal["f32", "f16", "bf16"] | None = None,
    force: bool = False,
) -> None:
    """Writes a mapping of arrays as one file (safetensors, `.npz`, `.npy` or `.pth`), or as an Orbax tree.

    The keys of nested mappings are joined by "/", and a tree has a level for each part of a name between slashes.
    `dtype` applies to the floats.
    """
    tensors = [(name, pack(name, values, keep_bfloat16=True)) for name, values in _leaves(arrays, "")]
    _native.save(tensors, out, {"to": to, "dtype": dtype, "force": force})


def _leaves(tree: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, ArrayLike]]:
    for key, value in tree.items():
        if isinstance(value, (list, tuple)) and any(
            isinstance(item, Mapping) or hasattr(item, "shape") for item in value
        ):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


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
