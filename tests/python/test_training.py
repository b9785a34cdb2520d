"""Training on one machine."""

import signal
from pathlib import Path

import pytest

import relume
from cases import FIXTURES, path_of, read_json, trainable, write_pairs


def test_the_losses_are_those_of_t5x(tmp_path: Path) -> None:
    expected, batch = read_json("t5-train-v11", "expected-train.json"), FIXTURES / "t5-train-v11/batch.safetensors"
    options: relume.TrainOptions = {"steps": 5, "learning_rate": 0.01, "z_loss": 0.0001, "dropout": 0, "eval": batch}
    steps = relume.train(path_of("t5-train-v11"), batch, tmp_path, **options)
    assert [step.loss for step in steps] == pytest.approx(expected["losses"], rel=1e-4)
    assert steps[-1].saved and steps[-1].evaluation and steps[-1].evaluation.mean_loss < steps[-1].mean_loss
    assert relume.open(tmp_path).report.step == steps[-1].step == 12
    assert relume.train(path_of("t5-train-v11"), batch, tmp_path, **options) == []


@pytest.mark.parametrize("cause", [KeyboardInterrupt, SystemExit, ZeroDivisionError])
def test_a_run_that_is_stopped_is_saved_and_ends_as_if_it_never_was(cause: type[BaseException], tmp_path: Path) -> None:
    def stop(step: relume.TrainStep) -> None:
        if step.step == 9:
            number = signal.SIGINT if cause is KeyboardInterrupt else signal.SIGTERM
            1 / 0 if cause is ZeroDivisionError else signal.raise_signal(number)

    data, options = write_pairs(tmp_path / "pairs.jsonl"), relume.TrainOptions(steps=5, batch=4, dropout=0.1)
    # The traceback is kept, as a notebook keeps it, and must not keep the folder locked.
    with pytest.raises(cause) as kept:
        relume.train(trainable(), data, tmp_path / "stopped", on_step=stop, **options)
    assert kept.tb and relume.open(tmp_path / "stopped").report.step == 9
    assert [step.step for step in relume.train(trainable(), data, tmp_path / "stopped", **options)] == [10, 11, 12]
    relume.train(trainable(), data, tmp_path / "whole", **options)
    assert relume.diff(tmp_path / "stopped", tmp_path / "whole").equal
