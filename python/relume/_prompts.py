"""Tells one prompt from many, and text from ids from messages."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

from . import _native
from ._errors import InputError

Ids: TypeAlias = Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, str]]
Prompt: TypeAlias = str | Ids | Messages


def listed(given: object) -> tuple[list[Any], bool]:
    """The prompts, and whether a single one was given. An empty list is no prompts."""
    if isinstance(given, str):
        return [given], True
    items = _items(given)
    if items and isinstance(items[0], Number | Mapping):
        return [items], True
    return [item if isinstance(item, str) else _items(item) for item in items], False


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


def _items(given: object) -> list[Any]:
    if isinstance(given, bytes | bytearray | Mapping | set) or not isinstance(given, Iterable):
        raise TypeError(f"a prompt is a text, a list of ids or a list of messages, and not {type(given).__name__}")
    # The items of another library's array would be arrays themselves.
    return list(given.tolist() if hasattr(given, "tolist") else given)
