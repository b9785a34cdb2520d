"""Tells one prompt from many, and text from ids from messages."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from numbers import Number
from typing import Any, TypeAlias

from . import _native
from ._errors import InputError

Ids: TypeAlias = Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Ids | Messages

_MESSAGE_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name"}
_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message")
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


def rendered(
    model: _native.Model, prompts: list[Any], options: Mapping[str, object] | None = None
) -> tuple[list[Any], bool]:
    """With messages as ids, and whether they were messages. `options` are those of generation."""
    kinds, options = {has_messages(prompt) for prompt in prompts}, dict(options or {})
    if len(kinds) > 1:
        raise InputError("either all prompts are messages, or none is")
    if kinds == {True}:
        return [model.encode_chat([_message(message) for message in prompt], options) for prompt in prompts], True
    for name in _CHAT_OPTIONS:
        if prompts and options.get(name):
            raise InputError(f'{name} is for a chat; give the prompt as [{{"role": "user", "content": text}}]')
    return prompts, False


def _message(message: object) -> dict[str, object]:
    if isinstance(message, Mapping):
        given = {key: value for key, value in message.items() if value is not None}
        has_text = isinstance(given.get("content", "" if "tool_calls" in given else None), str)
        if has_text and isinstance(given.get("role"), str) and given.keys() <= _MESSAGE_KEYS:
            return given
    raise InputError(f'a message is {{"role": text, "content": text}}, and not {message!r:.80}')


def as_json(name: str, given: object) -> str:
    """An option's value as the native half takes it. A Pydantic model stands for its schema."""

    def convert(value: object) -> object:
        for method in "model_json_schema", "json_schema":
            if hasattr(value, method):
                return getattr(value, method)()
        if is_dataclass(value) and not isinstance(value, type):
            return asdict(value)
        if isinstance(value, Mapping):
            return dict(value)
        if (plain := _plain(value)) is not value:
            return plain
        raise TypeError(f"{name} holds {value!r:.80}, which is not JSON")

    return given if name == "json_schema" and isinstance(given, str) else json.dumps(given, default=convert)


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
