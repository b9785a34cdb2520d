"""Training on one machine."""

import signal
from pathlib import Path
from typing import Any

import pandas
import pytest

import relume
from cases import FIXTURES, TOKENIZER, WORDS, path_of, read_json, trainable, write_pairs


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


def test_rows_in_memory_train_as_their_file_does(tmp_path: Path) -> None:
    base = relume.open(path_of("phi-lowbit-asym-int5"), tokenizer=TOKENIZER)
    pairs = list(zip(WORDS, reversed(WORDS), strict=True))
    frame = pandas.DataFrame(pairs, columns=["question", "answer"])
    frame.to_csv(tmp_path / "pairs.csv", index=False)
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]

    def losses(out: str, data: Any, chat: bool = False) -> list[float]:  # noqa: ANN401
        steps = relume.train(base, data, tmp_path / out, lora=2, steps=2, eval=data, chat=chat, schedule="cosine")
        assert steps[-1].best == "checkpoint-2"
        return [step.loss for step in steps]

    assert losses("file", tmp_path / "pairs.csv") == losses("frame", frame) == losses("pairs", pairs)
    assert losses("chats", chats) == losses("wrapped", pairs, chat=True)
    assert relume.load(tmp_path / "pairs").generate("the", max_tokens=2).tokens
    more = relume.train(path_of("phi-lowbit-asym-int5"), WORDS, tmp_path / "more", adapter=tmp_path / "pairs", steps=1)
    assert len(more) == 1

    frame.loc[2, "answer"] = None
    with pytest.raises(relume.InputError, match=r"^data: line 3 has no target"):
        relume.train(base, frame, tmp_path / "bad", lora=2)
    assert not (tmp_path / "bad").exists()
