"""A model over a file of rows, and the scores of its answers."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._errors import InputError
from ._model import Model
from ._options import GenerateOptions, JobOptions, Path
from ._prompts import items
from ._results import Score, build

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class JobSummary:
    """What a job did."""

    rows: int
    skipped: list[int]
    """The lines of the rows that were skipped."""
    cut: list[int]
    """The lines of those that were cut."""
    columns: list[str]
    """The columns that the output has gained."""
    score: Score | None
    """Of all the rows together, if they were scored."""


@dataclass(frozen=True)
class TextMetrics:
    """From 0 to 100, as the defaults of sacreBLEU and rouge-score give them."""

    exact_match: float
    bleu: float
    chrf: float
    rouge_1: float
    rouge_2: float
    rouge_l: float


@dataclass(frozen=True)
class LabelScores:
    """How well one label is told from the others, from 0 to 100."""

    label: str
    support: int
    """How many rows have it as their target."""
    predicted: int
    """How many got it as their answer."""
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class TextScores(TextMetrics):
    """One model's scores. With labels, `exact_match` is the accuracy."""

    macro_f1: float | None
    labels: list[LabelScores]


@dataclass(frozen=True)
class ChangedRow:
    """A row that two models answer differently."""

    line: int
    target: str
    answer: str
    against: str


@dataclass(frozen=True)
class TextEvaluation(TextScores):
    """The first model's scores, and how a second compares."""

    rows: int
    against: TextScores | None
    changed: list[ChangedRow]
    skipped: list[int]
    cut: list[int]


class Job:
    """A file of rows, how to read it, and where the results go. Each method reads the file anew.

    The output has every column of the input, and the results. After an interruption or a kill, the same call goes on.
    """

    def __init__(self, input: Path, output: Path | None = None, **options: Unpack[JobOptions]) -> None:
        self._native, self._output = _native.Job(input, {**options, "output": output}), output

    def generate(self, model: Model, **options: Unpack[GenerateOptions]) -> JobSummary:
        """Adds `response` and `finish_reason`."""
        return _summary(self._writing().answer(model._native, None, options))

    def classify(self, model: Model, labels: Iterable[str]) -> JobSummary:
        """Adds the likeliest label as `prediction`, and its `probability`."""
        return _summary(self._writing().answer(model._native, items(labels), {}))

    def score(self, model: Model, target: str | None = None) -> JobSummary:
        """Adds `log_likelihood`, `tokens` and `perplexity`: of `target`, or the row's own, or else of its prompt."""
        return _summary(self._writing().score(model._native, target))

    def embed(self, model: Model, *, pooling: Literal["mean", "last"] = "mean", normalize: bool = False) -> JobSummary:
        """Adds `embedding`."""
        return _summary(self._writing().embed(model._native, pooling, normalize))

    def evaluate(
        self,
        model: Model,
        *,
        against: Model | None = None,
        labels: Iterable[str] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> TextEvaluation:
        """Scores the answers, or the likeliest of `labels`, against the rows' targets. It needs no output."""
        second, names = None if against is None else against._native, None if labels is None else items(labels)
        values = json.loads(self._native.evaluate(model._native, second, names, options))
        other = values.get("against") and build(TextScores, values["against"], labels=_labels(values["against"]))
        changed = [build(ChangedRow, row) for row in values.get("changed", [])]
        return build(TextEvaluation, values, labels=_labels(values), against=other, changed=changed)

    def _writing(self) -> _native.Job:
        if self._output is None:
            raise InputError("the results would be lost; give the job an output")
        return self._native


def _summary(text: str) -> JobSummary:
    values = json.loads(text)
    return build(JobSummary, values, score=values["score"] and build(Score, values["score"]))


def _labels(values: dict[str, Any]) -> list[LabelScores]:
    return [build(LabelScores, label) for label in values.get("labels", [])]


def text_metrics(answers: Iterable[str], targets: Iterable[str]) -> TextMetrics:
    """Scores answers from anywhere, against one target each."""
    answers, targets = items(answers), items(targets)
    if len(answers) != len(targets):
        raise InputError(f"there are {len(targets)} targets for {len(answers)} answers; give one for each")
    return build(TextMetrics, json.loads(_native.text_metrics(list(zip(answers, targets, strict=True)))))
