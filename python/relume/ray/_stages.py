"""Batch inference: each actor of a Ray Data stage loads the model once, and adds columns to the rows that it gets."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from .. import _native
from .._checkpoint import Checkpoint, anchored
from .._errors import ComputeError, InputError
from .._model import Model, devices, load
from .._options import GenerateOptions, LoadOptions, Path
from .._prompts import has_messages

if TYPE_CHECKING:
    from typing_extensions import Unpack

# From the model and a list of texts for each input column, to a tuple of outputs for each row.
Work: TypeAlias = Callable[..., list[tuple[Any, ...]]]


class StageOptions(TypedDict, total=False):
    """How a stage runs."""

    workers: int | tuple[int, int] | None
    """The actors, or the fewest and the most of them. By default Ray adds actors while there is work and room."""
    load: LoadOptions | None
    """How each actor loads the model. Its `threads`, by default 1, are also the CPUs that the actor reserves."""
    rows: int
    """How many rows an actor is given at once. By default 64."""
    batch: int | None
    """How many of those run together. By default 16."""
    error_column: str | None
    """A row that does not suit the model gets its error here and nulls for outputs, and does not fail the job."""
    ray_remote_args: Mapping[str, Any] | None
    """More for `Dataset.map_batches`, such as `resources` or `num_gpus`."""


class GenerateStageOptions(StageOptions, GenerateOptions, total=False):
    """Both, for `generate`."""


def generate(
    dataset: Dataset,
    model: Path | Checkpoint,
    *,
    column: str = "prompt",
    output_column: str = "answer",
    **options: Unpack[GenerateStageOptions],
) -> Dataset:
    """Adds the answer to each row's prompt, its ids as `answer_tokens`, and its `finish_reason`."""
    generation = {name: value for name, value in options.items() if name not in StageOptions.__optional_keys__}
    _native.check_generation(generation)
    if generation.get("seed") is not None:
        raise InputError("a seed cannot make a stage repeatable, as Ray cuts the batches anew each time; leave it out")
    if generation.get("logprobs") is not None or generation.get("prompt_logprobs"):
        raise InputError("this stage has no column for logprobs; follow it with relume.ray.score")
    outputs = {
        output_column: pa.string(),
        f"{output_column}_tokens": pa.list_(pa.int32()),
        "finish_reason": pa.string(),
    }
    stage = {name: value for name, value in options.items() if name not in generation}
    return _add(dataset, model, [column], outputs, partial(_answers, generation), stage)


def score(
    dataset: Dataset,
    model: Path | Checkpoint,
    *,
    column: str = "prompt",
    target_column: str | None = None,
    **options: Unpack[StageOptions],
) -> Dataset:
    """Adds `log_likelihood`, `tokens` and `perplexity`: of each row's target, or without one, of its text."""
    outputs = {"log_likelihood": pa.float64(), "tokens": pa.int64(), "perplexity": pa.float64()}
    return _add(dataset, model, [column, target_column] if target_column else [column], outputs, _scores, options)


def embed(
    dataset: Dataset,
    model: Path | Checkpoint,
    *,
    column: str = "prompt",
    output_column: str = "embedding",
    pooling: Literal["mean", "last"] = "mean",
    normalize: bool = False,
    **options: Unpack[StageOptions],
) -> Dataset:
    """Adds each row's vector, as a list of float32."""
    work = partial(_vectors, {"pooling": pooling, "normalize": normalize})
    return _add(dataset, model, [column], {output_column: pa.list_(pa.float32())}, work, options)


def _answers(options: dict[str, Any], model: Model, prompts: list[str], *, batch: int | None) -> list[tuple[Any, ...]]:
    answers = model.generate(prompts, batch=batch, **options)
    return [(answer.text, answer.tokens, answer.finish_reason) for answer in answers]


def _scores(
    model: Model, texts: list[str], targets: list[str] | None = None, *, batch: int | None
) -> list[tuple[Any, ...]]:
    scores = model.score(texts, targets, batch=batch)
    return [(score.log_likelihood, score.tokens, score.perplexity) for score in scores]


def _vectors(options: dict[str, Any], model: Model, texts: list[str], *, batch: int | None) -> list[tuple[Any, ...]]:
    return [(vector,) for vector in model.embed(texts, batch=batch, **options)]


def _add(
    dataset: Dataset,
    model: Path | Checkpoint,
    inputs: list[str],
    outputs: dict[str, pa.DataType],
    work: Work,
    options: Mapping[str, Any],
) -> Dataset:
    if unknown := options.keys() - StageOptions.__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)} here; there are {', '.join(StageOptions.__annotations__)}")
    loading = dict(options.get("load") or {})
    loading["threads"] = loading.get("threads") or 1
    if isinstance(draft := loading.get("draft"), str | os.PathLike):
        loading["draft"] = anchored(draft)
    workers = options.get("workers")
    fewest, most = (workers, workers) if isinstance(workers, int) else workers or (1, None)
    source = model if isinstance(model, Checkpoint) else anchored(model)
    resources = {"num_cpus": loading["threads"], "num_gpus": int(str(loading.get("device")).startswith("gpu"))}
    work = partial(work, batch=options.get("batch"))
    return dataset.map_batches(
        Stage,
        fn_constructor_args=(source, loading, inputs, outputs, work, options.get("error_column")),
        batch_size=options.get("rows", 64),
        batch_format="pyarrow",
        compute=ActorPoolStrategy(min_size=fewest, max_size=most),
        **(resources | dict(options.get("ray_remote_args") or {})),
    )


class Stage:
    """One actor's model. It keeps nothing between batches, so Ray may give a lost batch to any other."""

    def __init__(
        self,
        model: Path | Checkpoint,
        loading: LoadOptions,
        inputs: list[str],
        outputs: dict[str, pa.DataType],
        work: Work,
        error_column: str | None,
    ) -> None:
        self.model = load(model, **(loading | {"device": _given_device(loading.get("device"))}))
        self.inputs, self.outputs, self.work, self.error_column = inputs, outputs, work, error_column
        self.is_proven = False

    def __call__(self, table: pa.Table) -> pa.Table:
        added = self.outputs | ({self.error_column: pa.string()} if self.error_column else {})
        if missing := [name for name in self.inputs if name not in table.column_names]:
            raise InputError(f"the dataset has no column {missing[0]!r}; it has {', '.join(table.column_names)}")
        if taken := [name for name in added if name in table.column_names]:
            raise InputError(f"the dataset already has a column {taken[0]!r}; rename or drop it first")
        columns = [table[name].to_pylist() for name in self.inputs]
        rows = self._run(columns)
        if not self.is_proven and all(row[-1] for row in rows):
            # A wrong option would fail every row, and must not be set aside as their fault.
            self.work(self.model, *[[_plain_row_like(values)] for values in columns])
        self.is_proven = True
        for index, (name, kind) in enumerate(added.items()):
            table = table.append_column(name, pa.array([row[index] for row in rows], kind))
        return table

    def _run(self, columns: list[list[Any]]) -> list[tuple[Any, ...]]:
        """Each row's outputs, and then its error."""
        try:
            for name, values in zip(self.inputs, columns, strict=True):
                if strays := [value for value in values if not isinstance(value, str | list)]:
                    raise InputError(f"the column {name!r} holds {strays[0]!r}, which is no prompt")
            return [(*row, None) for row in self.work(self.model, *columns)]
        except (InputError, TypeError) as error:
            if not self.error_column:
                raise
            if len(columns[0]) == 1:
                return [(*[None] * len(self.outputs), str(error))]
        # Prompts are checked before any runs, so halving finds the bad rows at little cost.
        half = len(columns[0]) // 2
        return self._run([values[:half] for values in columns]) + self._run([values[half:] for values in columns])


def _given_device(device: str | None) -> str | None:
    """Within an actor, "gpu:N" counts the GPUs that Ray gave it. Ray hides the others only from CUDA and its kin."""
    kind, _, number = (device or "cpu").partition(":")
    given = [str(gpu) for gpu in ray.get_gpu_ids()]
    if kind != "gpu" or not given or not (number or "0").isdecimal():
        return device
    if (index := int(number or 0)) >= len(given):
        raise InputError(f'there is no {device} among the {len(given)} that Ray gave this actor; use "gpu"')
    if given[index].isdecimal():
        return f"gpu:{given[index]}"
    gpus = [found.device for found in devices() if found.kind not in ("processor", "software")]
    if len(gpus) != 1:
        raise ComputeError(
            f"Ray gave this actor the GPU {given[index]}, which is no number; start Ray with the GPUs' numbers in "
            "CUDA_VISIBLE_DEVICES"
        )
    return gpus[0]


def _plain_row_like(values: list[Any]) -> object:
    if any(map(has_messages, values)):
        return [{"role": "user", "content": "a plain row"}]
    return [1, 1] if any(isinstance(value, list) for value in values) else "a plain row"
