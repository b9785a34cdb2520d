"""Tells one prompt from many, and text from ids from messages."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

from . import _native
from ._errors import InputError

Ids: TypeAlias = Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, str]]
Prompt: TypeAlias = str | Ids | Messages

_FORMS = "a prompt is a text, a list of ids or a list of messages"


def listed(given: object) -> tuple[list[Any], bool]:
    """The prompts, and whether a single one was given. An empty list is no prompts."""
    given = _plain(given)
    if isinstance(given, str):
        return [given], True
    found = items(given)
    if found and isinstance(found[0], Number | Mapping) and not any(isinstance(item, str) for item in found):
        return [found], True
    for index, item in enumerate(found):
        # pandas marks a missing text with NaN.
        if not isinstance(item, Iterable):
            raise InputError(f"item {index} is {item!r:.80}, which is no prompt; drop or fill the rows that have none")
    return [item if isinstance(item, str) else items(item) for item in found], False


def one(given: object) -> str | list[Any]:
    prompts, is_one = listed(given)
    if not is_one:
        raise InputError("this takes one prompt: a text, ids or messages")
    prompt: str | list[Any] = prompts[0]
    return prompt


def batch_size(given: int | None) -> int:
    return 16 if given is None else given


def has_messages(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def rendered(model: _native.Model, prompts: list[Any]) -> tuple[list[Any], bool]:
    """With messages as ids, and whether they were messages."""
    kinds = {has_messages(prompt) for prompt in prompts}
    if len(kinds) > 1:
        raise InputError("either all prompts are messages, or none is")
    if kinds != {True}:
        return prompts, False
    return [model.encode_chat([_turn(message) for message in prompt]) for prompt in prompts], True


def _turn(message: object) -> tuple[str, str]:
    match message:
        case {"role": str(role), "content": str(content), **rest} if all(value is None for value in rest.values()):
            return role, content
    raise InputError(f'a message is {{"role": text, "content": text}}, and not {message!r:.80}')


def items(given: object) -> list[Any]:
    """Of a list, an iterator, or an array or a column of any library. What would iterate over its labels is refused."""
    given = _plain(given)
    if (columns := _columns(given)) is not None:
        names = list(map(repr, columns)) or ["NAME"]
        raise InputError(f"a table is no prompt; give one column, as table[{names[0]}], of {', '.join(names):.200}")
    if isinstance(given, Mapping):
        keys = ", ".join(map(repr, given))
        raise TypeError(f"{_FORMS}, and not {type(given).__name__}; give one of its values, of {keys:.200}")
    if isinstance(given, str | bytes | bytearray | memoryview | set | frozenset) or not isinstance(given, Iterable):
        raise TypeError(f"{_FORMS}, and not {type(given).__name__}")
    found = [item if type(item) in (int, str) else _plain(item) for item in given]
    if any(isinstance(item, bool) for item in found):
        raise TypeError(f"{_FORMS}, and not a list of bool")
    return found


def _plain(value: object) -> object:
    """An array, a column or a scalar of NumPy, PyTorch, pandas, Arrow or Polars, in Python's own types."""
    if _columns(value) is not None:
        return value
    for name in "tolist", "to_pylist", "to_list", "as_py":
        if hasattr(type(value), name):
            return getattr(value, name)()
    return value


def _columns(value: object) -> Iterable[object] | None:
    """The names of a table's columns. The type is asked, as a Series answers to its labels."""
    names = [name for name in ("column_names", "columns") if hasattr(type(value), name)]
    return getattr(value, names[0]) if names else None
