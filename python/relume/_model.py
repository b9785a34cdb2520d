"""A loaded model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NoReturn, cast, overload

from . import _native
from ._arrays import normalized, pack
from ._checkpoint import Checkpoint, opened
from ._errors import InputError
from ._options import EpisodeOptions, Framing, GenerateOptions, LoadOptions, OpenAndLoadOptions, OpenOptions, Path
from ._policy import Episode, EpisodeBatch, Inputs
from ._prompts import Ids, Messages, Prompt, batch_size, has_messages, items, listed, one, rendered
from ._results import Actions, Classification, Completion, Device, Report, Score, build, completion
from ._rollout import Environment, Rollout, roll_out
from ._streaming import Chat, Stream

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from typing_extensions import Unpack

    from ._arrays import Floats
    from ._policy import Images, Proprio
    from ._rollout import Observe


class Model:
    """A language model, a robot policy or an ncnn graph. `relume.load` makes one.

    A prompt is a text, a list of ids, or a list of {"role": …, "content": …} for the model's chat template. T5's ids
    may be padded with 0. A method that does not suit the model raises InputError. Threads may share a model; a forked
    child must load its own.
    """

    report: Report
    """That of its checkpoint."""

    def __init__(self, checkpoint: Checkpoint, **options: Unpack[LoadOptions]) -> None:
        reads_text, draft = checkpoint._options.get("tokenizer") is not False, options.get("draft")
        loading = {**options, "draft": None if draft is None else opened(draft)._native}
        self._native = _native.Model(checkpoint._native, reads_text, loading)
        self.report = checkpoint.report

    @property
    def context(self) -> int:
        """The most tokens in a sequence. With an encoder, prompt and answer may each have as many."""
        return self._native.context()

    def encode(self, prompt: str | Messages) -> list[int]:
        """The ids that the model is given for a prompt, with its start or end token."""
        [ids], _ = rendered(self._native, [one(prompt)])
        return self._native.encode(ids) if isinstance(ids, str) else list(ids)

    def decode(self, ids: Ids) -> str:
        """The text of some ids."""
        return self._native.decode(items(ids))

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, batch: int | None = None, **options: Unpack[GenerateOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Iterable[Prompt], *, batch: int | None = None, **options: Unpack[GenerateOptions]
    ) -> list[Completion]: ...
    def generate(
        self, prompt: Prompt | Iterable[Prompt], *, batch: int | None = None, **options: Unpack[GenerateOptions]
    ) -> Completion | list[Completion]:
        """Answers a prompt, or each of many in their order, `batch` (16) at a time. Each gets what it would alone."""
        prompts, is_one = listed(prompt)
        prompts, is_chat = rendered(self._native, prompts, options)
        answers = [
            completion(values)
            for values in json.loads(self._native.generate(prompts, is_chat, batch_size(batch), options))
        ]
        return answers[0] if is_one else answers

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Stream:
        """Answers a prompt piece by piece. Beam search gives one piece, at its end."""
        [ready], is_chat = rendered(self._native, [one(prompt)], options)
        return Stream(_native.Stream(self._native, ready, is_chat, options))

    def chat(self, system: str | None = None, *, chat_template_kwargs: Mapping[str, object] | None = None) -> Chat:
        """Starts a conversation, after a system message if one is given."""
        return Chat(_native.Chat(self._native, system, {"chat_template_kwargs": chat_template_kwargs}))

    @overload
    def score(self, text: str | Ids, target: str | Ids | None = None, *, batch: int | None = None) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self,
        text: str | Ids | Iterable[str | Ids],
        target: str | Ids | Iterable[str | Ids] | None = None,
        *,
        batch: int | None = None,
    ) -> list[Score]: ...
    def score(
        self,
        text: str | Ids | Iterable[str | Ids],
        target: str | Ids | Iterable[str | Ids] | None = None,
        *,
        batch: int | None = None,
    ) -> Score | list[Score]:
        """How likely `target` is after `text`, or without one, all of `text` after its first token. T5 needs a target.

        Many texts have a target each, or share one. One text with many targets ranks those.
        """
        texts, is_one_text = listed(text)
        targets, is_one_target = ([None], True) if target is None else listed(target)
        if any(map(has_messages, texts + targets)):
            raise InputError("score takes texts or ids; Model.encode gives the ids of messages")
        texts = texts * len(targets) if is_one_text else texts
        targets = targets * len(texts) if is_one_target else targets
        if len(targets) != len(texts):
            raise InputError(f"there are {len(targets)} targets for {len(texts)} texts; give one, or one for each")
        pairs = list(zip(texts, targets, strict=True))
        scores = [Score(*score) for score in self._native.score(pairs, batch_size(batch))]
        return scores[0] if is_one_text and is_one_target else scores

    @overload
    def classify(  # type: ignore[overload-overlap]
        self, text: str, labels: Iterable[str], *, batch: int | None = None, **options: Unpack[Framing]
    ) -> Classification: ...
    @overload
    def classify(
        self, text: Iterable[str], labels: Iterable[str], *, batch: int | None = None, **options: Unpack[Framing]
    ) -> list[Classification]: ...
    def classify(
        self, text: str | Iterable[str], labels: Iterable[str], *, batch: int | None = None, **options: Unpack[Framing]
    ) -> Classification | list[Classification]:
        """The likeliest of the labels as the answer to a text, or to each of many."""
        (texts, is_one), names = listed(text), items(labels)
        each = _native.classify(self._native, texts, names, batch_size(batch), options)
        found = [Classification(names[best], dict(zip(names, shares, strict=True))) for best, shares in each]
        return found[0] if is_one else found

    def embed(
        self,
        text: Prompt | Iterable[Prompt],
        *,
        pooling: Literal["mean", "last"] = "mean",
        normalize: bool = False,
        batch: int | None = None,
    ) -> Floats:
        """The encoder's output or the last hidden states, pooled: [width] for one text, [texts, width] for many."""
        texts, is_one = listed(text)
        # With no text at all, a stand-in gives the width.
        rows = self._native.embed(rendered(self._native, texts)[0] or [[1]], pooling, batch_size(batch))[: len(texts)]
        rows = normalized(rows) if normalize else rows
        return rows[0] if is_one else rows

    def forward(
        self, inputs: Mapping[str, ArrayLike], *, dataset: str | None = None, blobs: str | Sequence[str] = ()
    ) -> dict[str, Floats]:
        """One pass, with named arrays in and out.

        `input_ids` [T] gives `logits` [T, V]. For T5 it gives `encoder_output`, and `decoder_input_ids` then give
        `logits`. A policy takes Octo's batch, with its paths joined by "/". An ncnn graph takes and gives its blobs:
        its outputs, or the `blobs` named, for which only the layers that they need run.
        """
        arrays = [(name, pack(name, values)) for name, values in inputs.items()]
        return dict(self._native.forward(arrays, dataset, [blobs] if isinstance(blobs, str) else blobs))

    def episode(
        self, instruction: str | None = None, *, goal: Images | None = None, **options: Unpack[EpisodeOptions]
    ) -> Episode:
        """Starts a robot on a task: an instruction, images of the goal, or both."""
        return Episode(self._native, instruction, goal, options)

    def episodes(
        self,
        instructions: Sequence[str | None] | None = None,
        *,
        goals: Images | Sequence[Images | None] | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> EpisodeBatch:
        """Starts a batch of environments, with an instruction or a goal for each."""
        return EpisodeBatch(self._native, instructions, goals, options)

    def rollout(
        self,
        env: Environment,
        instruction: str | None = None,
        *,
        goal: Images | None = None,
        observe: Observe | None = None,
        max_steps: int = 1000,
        **options: Unpack[EpisodeOptions],
    ) -> Rollout:
        """Resets a Gymnasium environment, and acts in it until it ends. `seed` also goes to its `reset`.

        `observe` turns an observation into `(images, proprio)`. Without it, pictures are looked for under `image_NAME`,
        `NAME` or `pixels`, and else rendered; the state is `proprio`, `state`, `agent_pos`, or a flat observation
        itself. Actions are clipped to a `Box`.
        """
        episode = self.episode(instruction, goal=goal, **options)
        return roll_out(episode, Inputs(self._native), env, observe, options.get("seed"), max_steps)

    def act(
        self,
        images: Images,
        instruction: str | None = None,
        *,
        goal: Images | None = None,
        proprio: Proprio | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> Actions:
        """The actions for one observation alone, as `relume act` gives them. A control loop wants an `episode`."""
        episode = self.episode(instruction, goal=goal, **options)
        return episode.predict([images], None if proprio is None else [proprio])

    def __reduce__(self) -> NoReturn:
        raise TypeError("a loaded model cannot be pickled; send its path or its Checkpoint, and load it there")

    def __repr__(self) -> str:
        return f"<relume.Model {self.report.path!r}: {self.report.family}>"


def load(model: Path | Checkpoint, **options: Unpack[OpenAndLoadOptions]) -> Model:
    """Reads and packs the weights of a file, a folder, a Hugging Face "owner/name" or an open checkpoint."""
    running = cast(LoadOptions, dict(options))
    if not isinstance(model, Checkpoint):
        opening = {name: value for name, value in options.items() if name in OpenOptions.__optional_keys__}
        running = cast(LoadOptions, {name: value for name, value in options.items() if name not in opening})
        model = Checkpoint(model, **cast(OpenOptions, opening))
    return Model(model, **running)


def devices() -> Sequence[Device]:
    """The processor, then the GPUs from the best down."""
    return [build(Device, values) for values in json.loads(_native.devices())]
