"""Training, and the loop that one machine and a cluster share."""

from __future__ import annotations

import json
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from . import _native
from ._checkpoint import Checkpoint, opened
from ._errors import logger
from ._examples import Lines, as_file
from ._options import Examples, Path, TrainOptions
from ._results import Evaluation, TrainStep, build

if TYPE_CHECKING:
    from typing_extensions import Unpack

OnStep: TypeAlias = Callable[[TrainStep], object]


class Run(Protocol):
    """What trains. The texts are the library's JSON."""

    def plan(self) -> str: ...
    def evaluate(self) -> str: ...
    def step(self) -> str: ...
    def save(self) -> int: ...


def train(
    model: Path | Checkpoint,
    data: Examples,
    out: Path,
    *,
    on_step: OnStep | None = None,
    **options: Unpack[TrainOptions],
) -> list[TrainStep]:
    """Trains a language model, an adapter or a robot policy, into the folder `out`, and returns the steps that it made.

    `data` is a file, a DataFrame, or rows: texts, dicts, `(prompt, answer)` pairs, or lists of messages. For a
    policy, it is the folder of a dataset.

    If `out` holds the same run, it goes on from there. `on_step` is given each step. If that raises, or on Ctrl-C,
    SIGHUP or SIGTERM, the present step is finished and saved first; a second Ctrl-C does not wait.
    """
    steps: list[TrainStep] = []
    with closing(start(model, data, out, (0, 1), options)) as run:
        follow(run, steps, on_step)
    return steps


def start(
    model: Path | Checkpoint, data: Examples | Lines, out: Path, share: tuple[int, int], options: Mapping[str, Any]
) -> _native.Training:
    own = dict(options)
    if own.get("adapter") is None or isinstance(model, Checkpoint):
        checkpoint = opened(model, optimizer_state=not own.get("reset_optimizer"))
    else:
        checkpoint = Checkpoint(model, adapter=own.pop("adapter"))
    # The library has read the files by the time that it returns.
    with ExitStack() as files:
        if own.get("eval") is not None:
            own["eval"] = files.enter_context(as_file(own["eval"], "eval"))
        return _native.Training(checkpoint._native, files.enter_context(as_file(data, "data")), out, share, own)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Makes SIGHUP and SIGTERM raise `SystemExit` where they would kill the process, so that the step can be saved."""

    def leave(number: int, _frame: object) -> None:
        # A terminal that closes and its shell both send SIGHUP. A second SIGTERM is meant.
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        raise SystemExit(128 + number)

    fatal = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGTERM")]
    is_main = threading.current_thread() is threading.main_thread()
    caught = [number for number in fatal if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


@_exiting_on_signals()
def follow(run: Run, steps: list[TrainStep], on_step: OnStep | None) -> None:
    """Makes the steps that are left, and adds them to `steps`, in place of any that are made again."""
    plan = json.loads(run.plan())
    steps[:] = [step for step in steps if step.step <= plan["step"]]
    if plan["step"] >= plan["last_step"]:
        logger.warning("the run is already at step %d; raise steps= to go on", plan["step"])
        return
    logger.info("training from step %(step)d to %(last_step)d, at a learning rate of %(learning_rate)g", plan)
    logger.info("%d parameters to train, in about %d MiB of memory", plan["parameters"], plan["memory_bytes"] >> 20)
    if evaluation := json.loads(run.evaluate()):
        logger.info("step %d: %s", plan["step"], build(Evaluation, evaluation))

    is_stopped_by_caller = False
    try:
        while values := json.loads(run.step()):
            evaluation = values.get("evaluation")
            steps.append(build(TrainStep, values, evaluation=evaluation and build(Evaluation, evaluation)))
            if on_step:
                is_stopped_by_caller = True
                on_step(steps[-1])
                is_stopped_by_caller = False
    except BaseException as cause:
        # A step that failed has left nothing to save.
        if is_stopped_by_caller or not isinstance(cause, Exception):
            logger.warning("stopping after this step, to save it; the same call goes on from there")
            run.save()
        raise
