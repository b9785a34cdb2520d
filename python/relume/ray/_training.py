"""Data-parallel training: every worker holds the whole model, and takes a share of each batch."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .._checkpoint import Checkpoint, anchored
from .._errors import ComputeError, Error, FileError, InputError, logger
from .._examples import Lines, portable
from .._options import Examples, Path, TrainOptions
from .._results import TrainStep
from .._training import OnStep, follow, start

if TYPE_CHECKING:
    from typing_extensions import Unpack

SECONDS_BEFORE_A_WARNING = 10
SECONDS_TO_CLOSE = 1


def train(
    model: Path | Checkpoint,
    data: Examples,
    out: Path,
    *,
    workers: int,
    resources: Mapping[str, float] | None = None,
    restarts: int = 3,
    on_step: OnStep | None = None,
    **options: Unpack[TrainOptions],
) -> list[TrainStep]:
    """Trains as `relume.train` does, into the same kind of folder, with each batch shared among `workers` actors.

    `batch` counts the rows of all workers together, so a run may go on with any number of them, or without Ray. Each
    reserves `threads` CPUs, by default 1, and any other `resources`. When one is lost, all start again from the newest
    checkpoint, at most `restarts` times; `on_step` is then given the repeated steps again.
    """
    threads = options["threads"] = 1 if options.get("threads") is None else options["threads"]
    if workers < 1 or restarts < 0 or not threads or threads < 1:
        raise InputError("workers and threads must be at least 1, and restarts at least 0")
    shared: dict[str, object] = dict(options)
    if (held_out := options.get("eval")) is not None:
        shared["eval"] = portable(held_out, "eval")
    if adapter := options.get("adapter"):
        shared["adapter"] = anchored(adapter)
    job = (model if isinstance(model, Checkpoint) else anchored(model), portable(data, "data"), os.path.abspath(out))
    steps: list[TrainStep] = []
    while True:
        try:
            with closing(Team(workers, {"CPU": threads, **(resources or {})})) as team:
                team.start(job, shared)
                follow(team, steps, on_step)
            return steps
        except WorkerLost as cause:
            if not restarts:
                raise ComputeError(
                    f"{out}: a worker was lost; the same call goes on from the last checkpoint"
                ) from cause
            restarts -= 1
            logger.warning("a worker was lost; starting again from the last checkpoint of %s", out)


class WorkerLost(Exception):
    pass


class Team:
    """The workers, as one run. They step on the driver's word, so none waits in a sum while the first saves."""

    def __init__(self, size: int, resources: dict[str, float]) -> None:
        self.size, self.resources = size, resources
        self.workers: list[Any] = []
        self.calls: list[Any] = []
        self.directory: Any = None
        # All or none, so that two runs cannot each hold a part of the cluster for ever.
        self.places = placement_group([resources] * size)

    def start(self, job: tuple[Path | Checkpoint, str | Lines, str], options: Mapping[str, object]) -> None:
        from ._gloo import Directory

        if not self.places.wait(SECONDS_BEFORE_A_WARNING):
            logger.warning("waiting until the cluster has room for %d workers of %s", self.size, self.resources)
        others = {name: amount for name, amount in self.resources.items() if name not in ("CPU", "GPU", "memory")}
        for number in range(self.size):
            place = PlacementGroupSchedulingStrategy(self.places, placement_group_bundle_index=number)
            actor = ray.remote(Worker).options(
                num_cpus=self.resources["CPU"], resources=others, scheduling_strategy=place
            )
            self.workers.append(actor.remote(number, self.size))
        self.plans = self._all("start", *job, options)
        for what, fault in (("fingerprint", "another model or other data"), ("step", "other checkpoints in it")):
            if len({json.loads(plan)[what] for plan in self.plans}) > 1:
                raise FileError(f"{job[2]}: some workers see {fault}; use storage that every node shares")
        self.directory = ray.remote(Directory).options(num_cpus=0).remote()
        self._all("connect", self.directory)

    def plan(self) -> str:
        return str(self.plans[0])

    def evaluate(self) -> str:
        return str(self._all("evaluate")[0])

    def step(self) -> str:
        return str(self._all("step")[0])

    def save(self) -> int:
        return int(self._all("save")[0])

    def close(self) -> None:
        for actor in filter(None, [*self.workers[1:], self.directory]):
            ray.kill(actor)
        # A kill takes a moment, and whoever comes next needs the folder's lock.
        for first in self.workers[:1]:
            ray.wait([first.close.remote()], timeout=SECONDS_TO_CLOSE)
            ray.kill(first)
        remove_placement_group(self.places)
        # Ray would print each failure that was never fetched, though the first has been raised.
        for call in self.calls:
            with suppress(RayError):
                ray.get(call, timeout=SECONDS_TO_CLOSE)

    def _all(self, method: str, *arguments: object) -> list[Any]:
        calls = self.calls = [getattr(worker, method).remote(*arguments) for worker in self.workers]
        try:
            # The first failure must end the wait, as the others may be waiting for the worker that failed.
            pending = calls
            while pending:
                done, pending = ray.wait(pending)
                ray.get(done)
            return list(ray.get(calls))
        except RayActorError as error:
            raise WorkerLost(error) from error
        except RayTaskError as error:
            if isinstance(error.cause, ConnectionError):
                raise WorkerLost(error) from error
            if isinstance(error.cause, Error | TypeError):
                raise error.cause from None
            raise


class Worker:
    """Worker 0 also evaluates and writes."""

    def __init__(self, number: int, workers: int) -> None:
        self.share = (number, workers)

    def start(self, model: Path | Checkpoint, data: str | Lines, out: str, options: Mapping[str, object]) -> str:
        self.run = start(model, data, out, self.share, options)
        return self.run.plan()

    def connect(self, directory: object) -> None:
        from ._gloo import Ring

        self.ring = Ring(directory, *self.share)

    def evaluate(self) -> str:
        return self.run.evaluate()

    def step(self) -> str:
        found = self.run.gradients()
        if found is None:
            return json.dumps(None)
        self.ring.sum(*found[0], bits=32)
        self.ring.sum(*found[1], bits=64)
        return self.run.apply()

    def save(self) -> int:
        return self.run.save()

    def close(self) -> None:
        if hasattr(self, "run"):
            self.run.close()
