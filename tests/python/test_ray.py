"""A cluster of two nodes on loopback."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
import pytest
import ray
from ray._private.state import actors
from ray.cluster_utils import Cluster

import relume
import relume.ray
from cases import ROOT, TOKENIZER, load_t5, path_of, sentence, trainable, write_pairs
from recordings import episodes, write_rlds

pytestmark = pytest.mark.skipif(
    len(Path("/proc/net/route").read_text().splitlines()) > 1,
    reason="Ray listens on every interface, so tests/python/run gives it only loopback",
)

MEMORY = {"object_store_memory": 200 << 20}
TRAINING = relume.TrainOptions(steps=6, batch=8, dropout=0.1, learning_rate=0.01, save_every=2)


@pytest.fixture(scope="module")
def cluster() -> Iterator[str]:
    nodes = Cluster()
    try:
        nodes.add_node(num_cpus=2, resources={"seat": 1}, include_dashboard=False, **MEMORY)
        nodes.add_node(num_cpus=2, num_gpus=2, resources={"seat": 1}, **MEMORY)
        ray.init(address=nodes.address)
        yield nodes.address
    finally:
        ray.shutdown()
        nodes.shutdown()


def living(kind: str) -> list[dict[str, Any]]:
    """This cluster's actors of a class."""
    alive = [actor for actor in actors().values() if actor["State"] == "ALIVE"]
    return [actor for actor in alive if actor["ActorClassName"].startswith(kind)]


def t5() -> relume.Checkpoint:
    return relume.open(path_of("t5-hf-v10-bin"), tokenizer=TOKENIZER)


@pytest.mark.usefixtures("cluster")
def test_every_row_is_answered_once_though_a_worker_is_killed(tmp_path: Path) -> None:
    prompts, gate = [sentence(number) for number in range(400)], tmp_path / "open"

    def hold_back(batch: dict[str, Any]) -> dict[str, Any]:
        while batch["id"][0] >= 100 and not gate.exists():
            time.sleep(0.05)
        return batch

    rows = ray.data.from_items([{"id": at, "prompt": text} for at, text in enumerate(prompts)], override_num_blocks=20)
    placing = {"resources": {"seat": 1}}
    rows = rows.map_batches(hold_back, batch_size=None)
    answers = relume.ray.generate(rows, t5(), workers=2, rows=20, max_tokens=6, ray_remote_args=placing)
    answered: list[dict[str, Any]] = []
    for batch in answers.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        answered += batch.to_pylist()
        if not gate.exists():
            while len(workers := living("MapWorker")) < 2:
                time.sleep(0.05)
            assert len({worker["Address"]["NodeID"] for worker in workers}) == 2
            # Frozen first, so that it surely dies with batches in hand.
            os.kill(workers[0]["Pid"], signal.SIGSTOP)
            gate.touch()
            threading.Timer(3, os.kill, (workers[0]["Pid"], signal.SIGKILL)).start()

    assert int(actors(workers[0]["ActorID"])["NumRestarts"]) == 1
    answered.sort(key=lambda row: row["id"])
    assert [row["id"] for row in answered] == list(range(400))
    assert [row["answer"] for row in answered] == [alone.text for alone in load_t5().generate(prompts, max_tokens=6)]


@pytest.mark.usefixtures("cluster")
def test_stages_follow_each_other_and_can_set_bad_rows_aside() -> None:
    rows = ray.data.from_items([{"prompt": text, "target": "ja on"} for text in ("the", "", "al et", None)])
    rows = relume.ray.score(rows.repartition(1), t5(), target_column="target", workers=1, error_column="unscored")
    good, empty, _, absent = relume.ray.embed(rows, t5(), workers=1, error_column="error").take_all()
    assert good["log_likelihood"] == pytest.approx(load_t5().score("the", "ja on").log_likelihood)
    np.testing.assert_allclose(good["embedding"], load_t5().embed("the"), atol=1e-6)
    assert good["error"] is None and empty["embedding"] is None and empty["perplexity"] is None
    assert "is empty" in empty["unscored"] and "holds None" in absent["error"]


@pytest.mark.usefixtures("cluster")
def test_a_model_without_a_tokenizer_answers_ids_with_ids() -> None:
    path, rows = path_of("llama-3-tied"), ray.data.from_arrow(pyarrow.table({"prompt": [[], [5, None], [5, 6]]}))
    answers = relume.ray.generate(rows, path, workers=1, rows=2, batch=32, max_tokens=3, error_column="error")
    *bad, good = sorted(answers.take_all(), key=lambda row: row["error"] is None)
    assert len(bad) == 2 and all(row["error"] for row in bad)
    assert good["answer_tokens"] == relume.load(path).generate([5, 6], max_tokens=3).tokens


@pytest.mark.usefixtures("cluster")
def test_a_fault_is_told_as_it_is_on_one_machine(tmp_path: Path) -> None:
    rows = ray.data.from_items([{"prompt": "the"}])
    with pytest.raises(relume.InputError, match="top_p="):
        relume.ray.generate(rows, t5(), top_p=2)
    with pytest.raises(Exception, match="/no/model: there is no such file"):
        relume.ray.generate(rows, "/no/model", workers=1).take_all()
    with pytest.raises(Exception, match="T5 scores an answer"):
        relume.ray.score(rows, t5(), workers=1, error_column="error").take_all()
    with pytest.raises(relume.Error, match="absent.jsonl"):
        relume.ray.train(trainable(), tmp_path / "absent.jsonl", tmp_path / "run", workers=2, steps=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("cluster")
def test_an_actor_opens_the_gpu_that_it_was_given() -> None:
    if sum(device.kind != "processor" for device in relume.devices()) != 1:
        pytest.skip("it tells the GPUs apart by there being exactly one")

    class Holder:
        def gpus(self) -> list[int]:
            return list(map(int, ray.get_gpu_ids()))

    def answer() -> object:
        rows = ray.data.from_items([{"prompt": "the"}])
        return relume.ray.generate(rows, t5(), workers=1, load={"device": "gpu"}, max_tokens=3).take_all()[0]["answer"]

    holders: list[Any] = [ray.remote(Holder).options(num_cpus=0, num_gpus=1).remote() for _ in range(2)]
    first, second = sorted(holders, key=lambda holder: ray.get(holder.gpus.remote()))
    ray.kill(first)
    assert answer() == load_t5().generate("the", max_tokens=3).text
    first = ray.remote(Holder).options(num_cpus=0, num_gpus=1).remote()
    assert ray.get(first.gpus.remote()) == [0]
    ray.kill(second)
    with pytest.raises(Exception, match="there is no gpu:1"):
        answer()
    ray.kill(first)


def assert_alike(shared: Path, alone: Path) -> None:
    """Sums are made in another order, and so are not the same to the bit."""
    ours, theirs = relume.open(shared), relume.open(alone)
    assert list(ours) == list(theirs)
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=1e-4 * np.abs(expected).max(), err_msg=name)
    for file in "config.gin", "model-info.txt", f"checkpoint_{theirs.report.step}/relume-position.json":
        texts = [re.sub('"mean_loss": .*', "", (run / file).read_text()) for run in (shared, alone)]
        assert texts[0] == texts[1]


@pytest.mark.usefixtures("cluster")
def test_two_workers_match_one_on_the_doubled_batch_though_one_is_killed(tmp_path: Path) -> None:
    data, seen = write_pairs(tmp_path / "pairs.jsonl"), []

    def kill_once(step: relume.TrainStep) -> None:
        seen.append(step.step)
        if seen == [8, 9, 10, 11]:
            workers = living("Worker")
            assert len({worker["Address"]["NodeID"] for worker in workers}) == 2
            os.kill(workers[0]["Pid"], signal.SIGKILL)

    options = TRAINING | {"eval": data}
    on_two_nodes = partial(relume.ray.train, workers=2, resources={"seat": 1}, on_step=kill_once)
    shared = on_two_nodes(trainable(), data, tmp_path / "shared", **options)
    alone = relume.train(trainable(), data, tmp_path / "alone", **options)
    assert seen == [8, 9, 10, 11, 11, 12, 13]
    assert [(step.step, step.tokens) for step in shared] == [(step.step, step.tokens) for step in alone]
    assert [step.loss for step in shared] == pytest.approx([step.loss for step in alone], rel=1e-5)
    assert shared[-1].evaluation and shared[-1].evaluation.mean_loss < shared[0].mean_loss
    assert_alike(tmp_path / "shared", tmp_path / "alone")

    # It is an ordinary run, which one machine carries on.
    for run in "shared", "alone":
        assert len(relume.train(trainable(), data, tmp_path / run, steps=8)) == 2
    assert_alike(tmp_path / "shared", tmp_path / "alone")


@pytest.mark.usefixtures("cluster")
def test_two_workers_train_an_adapter_on_rows_as_one_does(tmp_path: Path) -> None:
    base, rows = relume.open(path_of("phi-lowbit-asym-int5"), tokenizer=TOKENIZER), [("in the", "ja"), ("on", "al et")]
    options = relume.TrainOptions(lora=2, steps=3, learning_rate=0.01, dropout=0.1, exact=True)
    shared = relume.ray.train(base, iter(rows), tmp_path / "shared", workers=2, **options)
    alone = relume.train(base, rows, tmp_path / "alone", **options)
    assert [step.loss for step in shared] == pytest.approx([step.loss for step in alone], rel=1e-4)
    assert relume.open(tmp_path / "shared").report.runnable


@pytest.mark.usefixtures("cluster")
def test_two_workers_train_a_policy_as_one_does(tmp_path: Path) -> None:
    base, data = relume.open(path_of("octo-train-diffusion"), tokenizer=TOKENIZER), write_rlds(tmp_path, episodes())
    options = relume.TrainOptions(steps=3, batch=5, learning_rate=0.001, image_sizes={"primary": (32, 32)})
    shared = relume.ray.train(base, data, tmp_path / "shared", workers=2, **options)
    alone = relume.train(base, data, tmp_path / "alone", **options)
    assert [step.loss for step in shared] == pytest.approx([step.loss for step in alone], rel=1e-4)
    assert relume.evaluate_policy(tmp_path / "shared", data).mse == pytest.approx(
        relume.evaluate_policy(tmp_path / "alone", data).mse, rel=0.01
    )


def test_the_examples_join_a_cluster_or_start_one(cluster: str, tmp_path: Path) -> None:
    def example(name: str, *arguments: str) -> str:
        return subprocess.check_output([sys.executable, ROOT / "examples" / name, *arguments], cwd=tmp_path, text=True)

    relume.convert(trainable(), tmp_path / "model", to="t5x")
    write_pairs(tmp_path / "pairs.jsonl")
    assert "step 9: loss" in example("ray_training.py", "model", "pairs.jsonl", "run", "--steps", "2")
    example("ray_inference.py", "run", "pairs.jsonl", "answers", "--column", "input", "--address", cluster)
    table = pyarrow.parquet.read_table(tmp_path / "answers")
    alone = relume.load(tmp_path / "run").generate(iter(table["input"].to_pylist()), max_tokens=64)
    assert len(alone) == 21 and table["answer"].to_pylist() == [answer.text for answer in alone]
