"""Training examples that are in memory, as the JSON Lines that the library reads."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ._errors import Error, InputError
from ._options import Examples


@dataclass(frozen=True)
class Lines:
    """Rows that have been written out, so that Ray can send them."""

    content: bytes


def portable(examples: Examples | Lines, name: str) -> str | Lines:
    """A file's absolute path, or the rows."""
    if isinstance(examples, Lines):
        return examples
    if isinstance(examples, str | os.PathLike):
        return os.path.abspath(examples)
    rows: Any = examples
    if isinstance(rows, Mapping):
        raise InputError(f"{name} is a dict; give a list with a dict for each row, or a DataFrame")
    if hasattr(rows, "iter_rows"):
        rows = rows.iter_rows(named=True)
    elif hasattr(rows, "iloc"):
        # pandas marks a missing cell as NaN, which must not be learned as text.
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    return Lines(b"".join(_line(row, f"line {number} of {name}") for number, row in enumerate(rows, 1)))


def _line(row: Any, place: str) -> bytes:  # noqa: ANN401
    if isinstance(row, list | tuple):
        if row and all(isinstance(message, Mapping) for message in row):
            row = {"messages": row}
        elif len(row) == 2:
            row = {"prompt": row[0], "answer": row[1]}
        else:
            raise InputError(f"{place} is neither a prompt with its answer nor a list of messages")
    try:
        return json.dumps(row, allow_nan=False, default=_plain).encode() + b"\n"
    except (TypeError, ValueError) as cause:
        raise InputError(f"{place} cannot be read ({cause}); correct or remove it") from None


def _plain(value: Any) -> object:  # noqa: ANN401
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def as_file(examples: Examples | Lines, name: str) -> Iterator[str | os.PathLike[str]]:
    """Rows get a temporary file, which an error then calls by `name`."""
    if isinstance(examples, str | os.PathLike):
        yield examples
        return
    lines = portable(examples, name)
    assert isinstance(lines, Lines)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, f"{name}.jsonl")
        with open(path, "wb") as file:
            file.write(lines.content)
        try:
            yield path
        except Error as error:
            if path in str(error):
                raise InputError(str(error).replace(path, name)) from None
            raise
