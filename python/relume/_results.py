"""What the calls return. The fields are those of the command's `--json`."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from ._arrays import Floats

Result = TypeVar("Result", bound="DataclassInstance")


def build(kind: type[Result], values: dict[str, Any], **converted: object) -> Result:
    """From the library's JSON, which leaves out some fields that are empty."""
    values = values | converted
    return kind(**{own.name: values.get(own.name) for own in fields(kind)})


@dataclass(frozen=True)
class Report:
    """What a checkpoint is, and whether it can run."""

    path: str
    """The file or folder that holds the tensors."""
    format: str
    """The container."""
    variant: str
    family: str | None
    """Such as "t5", "llama" or "octo", or "graph" for an ncnn graph that is interpreted, if it is known."""
    member: str
    tensors: int
    """How many there are, without optimizer state."""
    parameters: int | None
    """How many elements those have, if their shapes are known."""
    runnable: bool
    config: dict[str, Any]
    """Every field that `overrides` can set."""
    assumptions: list[str]
    """The fields that had to be guessed, as sentences."""
    graph: dict[str, Any] | None
    """An ncnn graph's inputs, outputs and layers."""
    policy: dict[str, Any] | None
    """A robot policy's cameras, window, horizon and datasets."""
    adapter: dict[str, Any] | None
    """A LoRA adapter's ranks and modules."""
    step: int | None
    steps: list[int]
    """Every finished step of the run."""
    optimizer: dict[str, Any] | None
    tokenizer: str | None
    """The file that the vocabulary is in."""
    tokenizer_problem: str | None
    robot_problem: str | None
    """What must still be said before a policy drives a robot."""
    problems: list[str]
    """What keeps it from running, as sentences."""


@dataclass(frozen=True)
class TensorInfo:
    """One stored tensor. A manifest may not know its type or its shape."""

    name: str
    dtype: str | None
    """As it is stored, such as "bf16" or "Q4_0"."""
    shape: tuple[int, ...] | None
    bytes: int | None
    """Its stored size, without compression."""
    is_state: bool
    """Whether it is optimizer state."""
    chunks: list[int] | None
    """The shape of the pieces that it is stored in."""
    partition: list[str | None] | None
    """The mesh axis that each of its axes was partitioned over."""


@dataclass(frozen=True)
class Device:
    """A device that this machine has."""

    device: str
    """What `device=` takes to choose it."""
    name: str
    kind: str
    driver: str


@dataclass(frozen=True)
class Logprob:
    """How likely a token was."""

    id: int
    logprob: float
    top: dict[int, float]
    """The likeliest ids at its place, the best first."""


def logprobs(values: dict[str, Any], key: str = "logprobs") -> list[Logprob]:
    def number(value: float | None) -> float:
        return float("-inf") if value is None else value

    return [
        Logprob(token["id"], number(token["logprob"]), {other: number(value) for other, value in token["top"]})
        for token in values.get(key, ())
    ]


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. It can go back into a message's `tool_calls` as it is."""

    name: str
    arguments: str
    """The text of a JSON object. It is unfinished if the answer was cut short within it."""


@dataclass(frozen=True)
class ToolCallDelta:
    """What a step adds to a call."""

    index: int
    """Which of the answer's calls it is."""
    name: str | None
    """In a call's first piece, its function."""
    arguments: str


@dataclass(frozen=True)
class Hypothesis:
    """One of a beam search's answers. The other fields are those of a `Completion`."""

    score: float
    """Its log-likelihood, after the length penalty."""
    text: str | None
    tokens: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: list[Logprob] = field(repr=False)
    reasoning: str | None = field(repr=False)
    tool_calls: list[ToolCall] = field(repr=False)


@dataclass(frozen=True)
class Completion:
    """An answer."""

    text: str | None
    """Without any stop string. None without a tokenizer."""
    tokens: list[int]
    """The generated ids, with the end token if one came."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: list[int] = field(repr=False)
    logprobs: list[Logprob] = field(repr=False)
    """One for each token, if they were asked for."""
    prompt_logprobs: list[Logprob] = field(repr=False)
    reasoning: str | None = None
    """In a chat, what the model wrote between `<think>` and `</think>`. `text` leaves it out."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The functions that it calls. `text` leaves them out."""
    beams: list[Hypothesis] = field(default_factory=list, repr=False)
    """With `n_best` above 1, the best answers. The first is this one."""


def completion(values: dict[str, Any]) -> Completion:
    def lists(answer: dict[str, Any]) -> dict[str, object]:
        calls = [build(ToolCall, call) for call in answer.get("tool_calls", ())]
        return {"logprobs": logprobs(answer), "tool_calls": calls}

    beams = [build(Hypothesis, beam, **lists(beam)) for beam in values.get("beams", ())]
    return build(Completion, values, **lists(values), prompt_logprobs=logprobs(values, "prompt_logprobs"), beams=beams)


@dataclass(frozen=True)
class Delta:
    """What a step adds to an answer."""

    text: str
    """The text that became certain, which may be none."""
    tokens: list[int]
    logprobs: list[Logprob] = field(repr=False)
    reasoning: str = ""
    """The reasoning that became certain, all of which comes before any text."""
    tool_calls: list[ToolCallDelta] = field(default_factory=list, repr=False)
    """What it adds to the calls, which come after all text."""


@dataclass(frozen=True)
class Classification:
    """The likeliest label, and how likely each is, given that the answer is one of them."""

    label: str
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Score:
    """The likelihood of a target."""

    log_likelihood: float
    """The sum of its tokens' natural logarithms."""
    tokens: int
    """How many those are."""
    perplexity: float


@dataclass(frozen=True, eq=False)
class Actions:
    """What a robot is to do, in the dataset's units."""

    next: Floats
    """[dim]: the action to carry out now."""
    chunk: Floats
    """[steps, dim]: the newest chunk, from this step on."""


@dataclass(frozen=True)
class Comparison:
    """How two checkpoints differ. Each pair has the first one's side first."""

    equal: bool
    """Whether they agree in all that decides the outputs, with every tensor within the tolerance."""
    config: list[dict[str, Any]]
    """The settings that differ: `field`, `values` and `changes_outputs`."""
    only_in_a: list[str]
    only_in_b: list[str]
    shared: int
    """How many tensors both have."""
    unread: int
    """How many of those were compared by shape alone, as one side is a manifest."""
    tensors: list[dict[str, Any]]
    """Those that are not identical, the worst first: `names`, `shapes`, `error`, `relative_error` and `hint`."""


@dataclass(frozen=True)
class Evaluation:
    """How the model does on the held-out examples."""

    mean_loss: float
    token_accuracy: float
    exact_match: float


@dataclass(frozen=True)
class TrainStep:
    """One update."""

    step: int
    """The count of updates, with this one and the model's own."""
    loss: float
    """Before the update, a decoder's mean over the learned tokens, or T5's sum unless `config.gin` divides it."""
    mean_loss: float
    """The same for each target token."""
    learning_rate: float
    tokens: int
    seconds: float
    evaluation: Evaluation | None
    """After the update, if one was due."""
    saved: bool
    best: str | None
    """The name of the kept checkpoint with the lowest held-out loss so far."""
