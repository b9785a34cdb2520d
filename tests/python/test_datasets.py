"""Robot datasets: reading them, their faults, and a policy's error on them."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pytest

import relume
from cases import ROOT, TOKENIZER, path_of
from recordings import CAMERA, SHARD, Episode, episodes, write_lerobot, write_rlds, write_video

WRITERS: dict[str, Callable[[Path, list[Episode]], Path]] = {
    "rlds": write_rlds,
    "v2-pictures": partial(write_lerobot, version="v2.1"),
    "v3-pictures": partial(write_lerobot, version="v3.0"),
    "v2-av1": partial(write_lerobot, version="v2.1", codec="libaom-av1"),
    "v3-h264": partial(write_lerobot, version="v3.0", codec="libx264"),
}
WITHOUT_VIDEO = ["rlds", "v2-pictures", "v3-pictures"]
SAMPLES = sorted(path.parent for path in (ROOT.parent / "shared/datasets").glob("*/facts.json"))
# Its head is deterministic, and it takes 14 numbers of proprioception and gives 14 of action.
POLICY = path_of("octo-10-proprio-l1-goal")


def command(*words: object, **variables: str) -> subprocess.CompletedProcess[str]:
    line = [sys.executable, "-m", "relume", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, env={**os.environ, **variables})


def only(episode: dict[str, Any], *endings: str) -> Any:  # noqa: ANN401
    [values] = [values for key, values in episode.items() if key.endswith(endings)]
    return values


def problem(path: Path) -> str:
    [sentence] = relume.Dataset(path).report().problems
    return sentence


@pytest.mark.parametrize("kind", WRITERS)
def test_episodes_come_back_as_they_were_recorded(kind: str, tmp_path: Path) -> None:
    recorded = episodes()
    dataset = pickle.loads(pickle.dumps(relume.Dataset(WRITERS[kind](tmp_path, recorded))))
    for read, written in zip(dataset, recorded, strict=True):
        np.testing.assert_array_equal(only(read, "action"), written["action"])
        np.testing.assert_array_equal(only(read, "state"), written["state"])
        assert only(read, "task", "instruction") == [written["task"]] * len(written["action"])
        pictures = only(read, "image", "front")
        assert pictures.dtype == np.uint8
        np.testing.assert_allclose(pictures.astype(int), written["image"], atol=0 if kind in WITHOUT_VIDEO else 5)
    assert len(dataset.read(-1, ["state"])) == 1
    with pytest.raises(IndexError):
        dataset[3]
    with pytest.raises(relume.InputError, match='no key "torque"'):
        dataset.read(0, ["torque"])

    report, actions = dataset.report(), np.concatenate([episode["action"] for episode in recorded])
    assert (report.episodes, report.frames, report.problems) == (3, 16, [])
    assert [(camera["name"], camera["size"]) for camera in report.matching["cameras"]] == [("primary", [32, 48])]
    assert report.matching["instructions"] == ["on the", "ja in"]
    assert (report.matching["training_episodes"], report.matching["held_out_episodes"]) == (2, 1)
    expected = {"mean": actions.mean(0), "std": actions.std(0), "p01": np.quantile(actions, 0.01, 0)}
    for name, values in expected.items():
        np.testing.assert_allclose(report.matching["statistics"]["action"][name], values, atol=1e-6)


def test_what_belongs_to_an_episode_has_no_steps(tmp_path: Path) -> None:
    offset = relume.Dataset(write_rlds(tmp_path, episodes()))[2]["episode_metadata/offset"]
    assert (offset.shape, offset.dtype, offset) == ((), np.int32, -2)


def test_pieces_slice_join_and_change_keys(tmp_path: Path) -> None:
    recorded = episodes()
    dataset = relume.Dataset(write_rlds(tmp_path, recorded))
    matching = dataset.report(action_key="delta(state[:2]),invert(clip(action[-1]))", proprio_key="none").matching
    parts = [np.c_[np.diff(it["state"][:, :2], axis=0), 1 - it["action"][:-1, -1].clip(0, 1)] for it in recorded]
    assert matching and "proprio" not in matching["statistics"]
    np.testing.assert_allclose(matching["statistics"]["action"]["mean"], np.concatenate(parts).mean(0), atol=1e-6)
    assert "is not a part of the 3 numbers" in dataset.report(action_key="action[2:5]").problems[0]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda shard: shard[:-9], "record 2 is cut short"),
        (lambda shard: shard[:50] + bytes([shard[50] ^ 1]) + shard[51:], "record 0 fails its checksum"),
        (lambda shard: shard[: 16 + int.from_bytes(shard[:8], "little")], "it has 1 episodes, and .* lists 3"),
    ],
)
def test_a_damaged_shard_is_named(damage: Callable[[bytes], bytes], words: str, tmp_path: Path) -> None:
    shard = write_rlds(tmp_path, episodes()) / SHARD
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(relume.FileError, match=f"{shard.name}: {words}"):
        relume.Dataset(tmp_path).report()


def test_a_missing_cut_or_short_video_is_found_without_decoding(tmp_path: Path) -> None:
    recorded = episodes()
    video = WRITERS["v3-h264"](tmp_path, recorded) / f"videos/{CAMERA}/file-000.mp4"
    video.write_bytes(video.read_bytes()[:-20])
    assert "file-000.mp4: the video is cut short" in problem(tmp_path)
    write_video(video, np.concatenate([recorded[0]["image"], recorded[1]["image"][:-1]]), "libx264")
    assert "ends before the last frame of episode 1" in problem(tmp_path)
    video.unlink()
    assert "the video of episode 0 is missing" in problem(tmp_path)


@pytest.mark.parametrize("kind", WITHOUT_VIDEO)
def test_unlike_shapes_and_nan_are_named_with_their_episode(kind: str, tmp_path: Path) -> None:
    unlike, with_nan = episodes(), episodes()
    # Its 12 numbers would make 4 whole steps of 3.
    unlike[1] = episodes(numbers=4, lengths=(3,))[0]
    sentence = problem(WRITERS[kind](tmp_path / "unlike", unlike))
    assert "in episode 1" in sentence and "action" in sentence and "same shapes" in sentence
    with_nan[2]["action"][3, 1] = np.nan
    assert "action[1] is NaN in step 3 of episode 2" in problem(WRITERS[kind](tmp_path / "nan", with_nan))


def test_a_number_that_never_moves_is_noted_and_not_magnified(tmp_path: Path) -> None:
    recorded = episodes(numbers=14)
    for episode in recorded:
        episode["action"][:, 1], episode["state"][:, 2] = 0.3, -7
    report = relume.Dataset(write_rlds(tmp_path, recorded)).report()
    assert "the action's numbers [1] never move" in report.notes[0] and "[2] never move" in report.notes[1]
    assert report.matching and report.matching["statistics"]["proprio"]["std"][2] == 1
    errors = relume.evaluate_policy(relume.open(POLICY, tokenizer=False), tmp_path, goal=True)
    assert errors.actions[1].baseline_rmse == 0
    spread = np.concatenate([episode["action"] for episode in recorded]).std(0)
    spread[1] = 1
    assert errors.mse == pytest.approx(((np.array([it.rmse for it in errors.actions]) / spread) ** 2).sum(), rel=1e-4)


@pytest.mark.parametrize("goal", [False, True])
def test_evaluation_replays_the_held_out_episodes(goal: bool, tmp_path: Path) -> None:
    recorded = episodes(numbers=14, lengths=(3, 4, 5, 6))
    data, checkpoint = WRITERS["v3-pictures"](tmp_path / "data", recorded), relume.open(POLICY, tokenizer=TOKENIZER)
    errors, policy = relume.evaluate_policy(checkpoint, data, held_out=0.5, goal=goal), relume.load(checkpoint)
    assert (errors.rows, errors.episodes, [replay.episode for replay in errors.replays]) == (11, 2, [2, 3])

    predicted = []
    for episode in recorded[2:]:
        robot = policy.episode(goal=episode["image"][-1]) if goal else policy.episode(episode["task"])
        predicted += [robot.step(*seen).next for seen in zip(episode["image"], episode["state"], strict=True)]
    np.testing.assert_array_equal(np.concatenate([replay.predicted for replay in errors.replays]), predicted)
    misses = np.array(predicted) - np.concatenate([episode["action"] for episode in recorded[2:]])
    np.testing.assert_allclose([it.mae for it in errors.actions], np.abs(misses).mean(0), rtol=1e-5)
    np.testing.assert_allclose([it.rmse for it in errors.actions], np.sqrt((misses**2).mean(0)), rtol=1e-5)


def test_the_command_describes_evaluates_and_plots(tmp_path: Path) -> None:
    data, plot = WRITERS["v2-av1"](tmp_path / "data", episodes(numbers=14)), tmp_path / "errors.svg"
    described = json.loads(command("inspect", data, "--json").stdout)
    assert (described["episodes"], described["frames"], described["keys"]["action"]["shape"]) == (3, 16, [14])
    assert "3 episodes, 16 frames at 10 a second" in command("inspect", data).stdout

    line = ["eval", POLICY, "--data", data, "--goal"]
    ran = command(*line, "--json", "--plot", plot)
    assert json.loads(ran.stdout)["rows"] == 4 and f"wrote {plot}" in ran.stderr
    drawing = ElementTree.parse(plot).getroot()
    assert sum(part.get("class") == "predicted" for part in drawing) == 14
    assert "joint_13" in [part.text for part in drawing]
    assert "joint_13" in command(*line).stdout
    for ran, words in [
        (command(*line, "--plot", plot), "already exists"),
        (command(*line, "--action-key", "action[:3]"), "actions have 14 numbers, and the dataset's have 3"),
        (command(*line, "--proprio-key", "state[:3]"), "takes 14 numbers of proprio"),
        (command(*line, "--held-out", "0"), "no episode is held out"),
        (command(*line, RELUME_FFMPEG=str(tmp_path / "absent")), "apt install ffmpeg"),
    ]:
        assert (ran.returncode, ran.stdout) == (1, "") and words in ran.stderr


def assert_statistics(report: relume.DatasetReport, expected: dict[str, Any]) -> None:
    assert report.matching
    found = report.matching["statistics"]
    assert [found[name] for name in ("num_transitions", "num_trajectories")] == [
        expected["num_transitions"],
        expected["num_trajectories"],
    ]
    for array in "action", "proprio":
        for name, values in expected[array].items():
            np.testing.assert_allclose(found[array][name], values, rtol=1e-5, atol=1e-6, err_msg=f"{array} {name}")


@pytest.mark.skipif(not SAMPLES, reason="the sample datasets are not beside this checkout")
@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
def test_a_sample_reads_as_its_own_library_read_it(folder: Path) -> None:
    facts, dataset = json.loads((folder / "facts.json").read_text()), relume.Dataset(folder)
    report = dataset.report()
    for key, described in facts["keys"].items():
        assert report.keys[key] == described
    for name, split in facts.get("splits", {"train": facts}).items():
        read = [dataset[number] for number in range(*report.splits[name])]
        instructions = [only(episode, "task", "instruction") for episode in read]
        assert list(map(len, instructions)) == split["episode_lengths"]
        assert [texts[0] for texts in instructions] == split["instructions"]
        for key, sums in split["sums"].items():
            values = np.concatenate([episode[key] for episode in read])
            np.testing.assert_allclose(values.sum(0, np.float64), sums, rtol=1e-6, atol=1e-6, err_msg=key)
        for pixels in split["pixels"]:
            picture = read[pixels["episode"]][pixels["key"]][pixels["frame"]]
            is_lossy = report.format == "rlds" or facts["keys"][pixels["key"]]["dtype"] == "video"
            np.testing.assert_allclose(picture.mean((0, 1)), pixels["channel_means"], atol=2 if is_lossy else 1e-3)
    assert_statistics(report, facts["statistics"])
    if standardized := facts.get("standardized"):
        report = dataset.report(standardize=standardized["function"])
        assert_statistics(report, standardized["statistics"])
        assert report.matching and report.matching["training_episodes"] == standardized["training_episodes"]
