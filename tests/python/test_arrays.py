"""One pass with arrays, and a robot's episodes."""

import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import NDArray

import relume
from cases import arrays, flags_of, having, load_case, path_of, read_json


@pytest.mark.parametrize("case", having("expected.safetensors"))
def test_a_pass_gives_what_the_framework_computed(case: str) -> None:
    facts = read_json(case)
    dataset = dict(flags_of(case)).get("--dataset")
    outputs = load_case(case).forward(arrays(case, "inputs.safetensors"), dataset=dataset)
    for name, expected in arrays(case, "expected.safetensors").items():
        limit = facts["tolerance"] * max(1, np.abs(expected).max())
        np.testing.assert_allclose(outputs[name], expected, rtol=0, atol=limit, strict=True)


def test_a_graph_takes_any_layout_and_changes_of_size() -> None:
    graph, given = relume.load(path_of("ncnn-pnnx-unet")), arrays("ncnn-pnnx-unet", "inputs.safetensors")["in0"]
    expected = graph.forward({"in0": given})["out0"]
    assert graph.forward({"in0": given[:, :8, :12]})["out0"].shape == (3, 16, 24)
    for same in np.asfortranarray(given), given.astype(">f8"), given.tolist(), given.repeat(2, axis=2)[..., ::2]:
        np.testing.assert_array_equal(graph.forward({"in0": same})["out0"], expected)
    for wrong in {}, {"other": given}, {"in0": given[:2]}, {"in0": given[:, :0]}, {"in0": given.astype(complex)}:
        with pytest.raises(relume.InputError):
            graph.forward(wrong)


def picture(seed: int) -> NDArray[np.uint8]:
    return np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)


def write_png(path: Path, pixels: NDArray[np.uint8]) -> Path:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 2, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(rows) + chunk(b"IEND"))
    return path


def test_a_robot_acts_as_the_command_has_it(tmp_path: Path) -> None:
    path, goal = path_of("octo-15-wrist-goal-padded"), write_png(tmp_path / "goal.png", picture(9))
    (tmp_path / "frames").mkdir()
    files = [write_png(tmp_path / f"frames/{step}.png", picture(step)) for step in range(3)]

    def command(image: Path) -> list[dict[str, list[float]]]:
        flags = ["--image", str(image), "--goal-image", str(goal), "--dataset", "short_arm", "--seed", "4", "--json"]
        printed = subprocess.check_output([sys.executable, "-m", "relume", "act", str(path), *flags])
        return [json.loads(line) for line in printed.splitlines()]

    policy = relume.load(path, tokenizer=False)
    alone = policy.act(files[0], goal=picture(9), dataset="short_arm", seed=4)
    np.testing.assert_array_equal(alone.chunk, np.array(command(files[0])[0]["actions"], np.float32), strict=True)

    episode, expected = policy.episode(goal={"primary": goal}, dataset="short_arm", seed=4), command(files[0].parent)
    for _ in range(2):
        for step in range(3):
            with pytest.raises(relume.InputError, match="uint8"):
                episode.step(picture(step) / 255)
            np.testing.assert_array_equal(episode.step(picture(step)).next, np.array(expected[step]["action"], "f4"))
            episode.prepare()
        episode.reset(goal=goal)


def test_proprioception_reaches_the_policy() -> None:
    policy = relume.load(path_of("octo-10-proprio-l1-goal"), tokenizer=False)
    assert policy.report.policy
    state = np.zeros(policy.report.policy["proprio"])
    still, moved = (policy.act(picture(0), goal=picture(1), proprio=state + shift).next for shift in (0, 1))
    assert not np.allclose(still, moved)
    with pytest.raises(relume.InputError, match="proprio"):
        policy.act(picture(0), goal=picture(1))


def test_a_frame_that_is_padding_is_not_seen() -> None:
    old, other, new = np.random.default_rng(0).integers(0, 256, (3, 20, 20, 3), np.uint8)
    episode = relume.load(path_of("octo-15-wrist-goal-padded"), tokenizer=False).episode(goal=new, dataset="short_arm")
    masked, also_masked = (episode.predict([first, new], timestep_pad_mask=[False, True]) for first in (old, other))
    np.testing.assert_array_equal(masked.chunk, also_masked.chunk)
    assert not np.array_equal(masked.chunk, episode.predict([old, new]).chunk)
    with pytest.raises(relume.InputError, match="the newest frame is masked"):
        episode.predict([old, new], timestep_pad_mask=[True, False])
