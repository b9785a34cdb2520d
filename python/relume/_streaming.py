"""Answers that are read while they grow, and conversations."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import _native
from ._errors import InputError
from ._options import GenerateOptions
from ._results import Completion, Delta, ToolCallDelta, build, completion, logprobs

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Stream(Iterator[Delta]):
    """The pieces of an answer. The model runs ahead of the reader until this is closed, dropped or interrupted."""

    completion: Completion | None
    """The whole answer, once the last piece has been read."""

    def __init__(self, native: _native.Stream) -> None:
        self._native, self.completion = native, None

    def __next__(self) -> Delta:
        if piece := self._native.next():
            is_last, values = piece[0], json.loads(piece[1])
            if not is_last:
                calls = [build(ToolCallDelta, call) for call in values["tool_calls"]]
                return build(Delta, values, logprobs=logprobs(values), tool_calls=calls)
            self.completion = completion(values)
        raise StopIteration

    def close(self) -> None:
        """Stops the work. Any thread may call this."""
        self._native.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Chat:
    """A conversation, whose cache is kept from turn to turn. `Model.chat` starts one.

    Turns are taken in order. One that fails, or is stopped before the model has finished it, is forgotten.
    """

    def __init__(self, native: _native.Chat) -> None:
        self._native = native

    def send(self, text: str, **options: Unpack[GenerateOptions]) -> Completion:
        """Answers a message."""
        with self.stream(text, **options) as stream:
            for _ in stream:
                pass
        assert stream.completion is not None, "a stream that is not closed ends with its answer"
        return stream.completion

    def stream(self, text: str, **options: Unpack[GenerateOptions]) -> Stream:
        """The same, piece by piece."""
        if options.get("chat_template_kwargs"):
            raise InputError("chat_template_kwargs hold for a whole conversation; give them to Model.chat")
        return Stream(self._native.send(text, options))

    def clear(self) -> None:
        """Forgets all but the system message."""
        self._native.clear()
