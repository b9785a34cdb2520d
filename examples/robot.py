"""Teaches a small Octo to turn a faucet either way in Meta-World, from pictures, and counts its successes.

    robot.py collect demonstrations/            the scripted experts, recorded as a LeRobot dataset
    robot.py evaluate --port 8000               a policy behind `relume serve`, from starts that it has not seen

It needs `pip install metaworld openpi-client pillow "pyarrow<22"`, and OSMesa (Debian's libosmesa6) unless MUJOCO_GL
names another renderer. docs/guides/robot.md has the commands between the two.
"""

import argparse
import io
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

os.environ.setdefault("MUJOCO_GL", "osmesa")

import mujoco
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from metaworld import envs, policies
from numpy.typing import NDArray
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image, ImageDraw

Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]

TASKS = {
    "open the faucet": (envs.SawyerFaucetOpenEnvV3, policies.SawyerFaucetOpenV3Policy),
    "close the faucet": (envs.SawyerFaucetCloseEnvV3, policies.SawyerFaucetCloseV3Policy),
}
# The corners of where the faucet may stand, in metres. Both tasks draw from it, so that a start does not tell the task.
PLACES = (-0.15, 0.75, 0.0), (0.15, 0.85, 0.0)
# An action is held for so many of Meta-World's steps, of which there are 80 a second.
HELD = 4
FPS = 80 // HELD
MOST_STEPS = 50
SIZE = 64
# The experts' actions are carried out with this much noise and recorded without, which shows how to recover.
NOISE = 0.4


class Camera:
    """Looks at the table from behind the faucet."""

    def __init__(self, model: mujoco.MjModel, size: int) -> None:
        model.vis.quality.offsamples = 0
        self.renderer = mujoco.Renderer(model, size, size)
        for costly in mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION:
            self.renderer.scene.flags[costly] = False
        self.view = mujoco.MjvCamera()
        self.view.lookat, self.view.distance, self.view.azimuth, self.view.elevation = (0, 0.66, 0.12), 0.75, -90, -50
        # Meta-World marks the goal with a site, which would give the task away.
        self.options = mujoco.MjvOption()
        self.options.sitegroup[:] = 0

    def picture(self, data: mujoco.MjData) -> Pixels:
        self.renderer.update_scene(data, self.view, self.options)
        return np.asarray(self.renderer.render())

    def close(self) -> None:
        self.renderer.close()


class Faucet:
    """One task. A policy is told the picture and the hand's position; only the expert knows where the faucet is."""

    def __init__(self, instruction: str) -> None:
        environment, expert = TASKS[instruction]
        self.env, self.expert = environment(), expert()
        # Meta-World's own tasks are 50 fixed places. These switches let `reset` take any.
        self.env._set_task_called = self.env._freeze_rand_vec = True
        self.camera = Camera(self.env.model, SIZE)

    def reset(self, place: NDArray[np.float64]) -> None:
        self.env._last_rand_vec = place
        self.env.reset()
        # Only one of the two tasks does this itself, and the hand would differ between them by a hair.
        mujoco.mj_forward(self.env.model, self.env.data)
        self.truth = self.env._get_obs()

    def observe(self) -> tuple[Pixels, Floats]:
        return self.camera.picture(self.env.data), self.truth[:3].astype(np.float32)

    def expert_action(self) -> Floats:
        with warnings.catch_warnings(action="ignore"):  # It warns of every action that needs clipping.
            return np.asarray(np.clip(self.expert.get_action(self.truth.copy()), -1, 1), np.float32)

    def step(self, action: NDArray[Any]) -> bool:
        """Whether the task is done, as Meta-World judges it."""
        for _ in range(HELD):
            self.truth, _, _, _, info = self.env.step(np.clip(action, -1, 1))
            if info["success"]:
                return True
        return False


def starts(episodes: int, seed: list[int]) -> Iterator[tuple[str, Faucet]]:
    """The tasks share the episodes evenly, and have the same places."""
    for index, instruction in enumerate(TASKS):
        faucet, random = Faucet(instruction), np.random.default_rng(seed)
        with closing(faucet.camera):
            for _ in range(index, episodes, len(TASKS)):
                faucet.reset(random.uniform(*PLACES))
                yield instruction, faucet


def demonstrate(faucet: Faucet, random: np.random.Generator) -> list[dict[str, Any]] | None:
    """The frames of an episode, unless the expert fails."""
    frames = []
    for _ in range(MOST_STEPS):
        (picture, hand), action, png = faucet.observe(), faucet.expert_action(), io.BytesIO()
        Image.fromarray(picture).save(png, "PNG")
        image = {"bytes": png.getvalue(), "path": None}
        frames.append({"observation.images.front": image, "observation.state": hand, "action": action})
        if faucet.step(action + np.append(random.normal(0, NOISE, 3), 0)):
            return frames
    return None


class Dataset:
    """Writes a folder in LeRobot's format v2.1."""

    DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    CHUNK = 1000

    def __init__(self, folder: Path) -> None:
        (folder / "meta").mkdir(parents=True)
        self.folder, self.frames = folder, 0
        self.episodes: list[dict[str, Any]] = []
        self.statistics: list[dict[str, Any]] = []

    def add(self, instruction: str, frames: list[dict[str, Any]]) -> None:
        index, steps = len(self.episodes), np.arange(len(frames))
        numbers = {key: np.stack([frame[key] for frame in frames]) for key in ("observation.state", "action")}
        numbers |= {
            "timestamp": (steps / FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, index),
            "index": self.frames + steps,
            "task_index": np.full_like(steps, list(TASKS).index(instruction)),
        }
        file = pa.struct({"bytes": pa.binary(), "path": pa.string()})
        pictures = {"observation.images.front": pa.array([frame["observation.images.front"] for frame in frames], file)}
        path = self.folder / self.DATA_PATH.format(episode_chunk=index // self.CHUNK, episode_index=index)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(pictures | {key: list(values) for key, values in numbers.items()}), path)

        def summary(rows: NDArray[Any]) -> dict[str, Any]:
            columns = rows.reshape(len(rows), -1)
            moments = {name: getattr(columns, name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}
            return moments | {"count": [len(rows)]}

        self.episodes.append({"episode_index": index, "tasks": [instruction], "length": len(frames)})
        self.statistics.append({"episode_index": index, "stats": {key: summary(it) for key, it in numbers.items()}})
        self.frames += len(frames)

    def finish(self) -> None:
        features = {
            "observation.images.front": ("image", [SIZE, SIZE, 3], ["height", "width", "channels"]),
            "observation.state": ("float32", [3], ["x", "y", "z"]),
            "action": ("float32", [4], ["x", "y", "z", "gripper"]),
            "timestamp": ("float32", [1], None),
            **{key: ("int64", [1], None) for key in ("frame_index", "episode_index", "index", "task_index")},
        }
        info = {
            "codebase_version": "v2.1",
            "robot_type": "sawyer",
            "fps": FPS,
            "total_episodes": len(self.episodes),
            "total_frames": self.frames,
            "total_tasks": len(TASKS),
            "total_videos": 0,
            "total_chunks": -(-len(self.episodes) // self.CHUNK),
            "chunks_size": self.CHUNK,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": self.DATA_PATH,
            "video_path": None,
            "features": {key: dict(zip(("dtype", "shape", "names"), it, strict=True)) for key, it in features.items()},
        }
        tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
        for name, rows in ("tasks", tasks), ("episodes", self.episodes), ("episodes_stats", self.statistics):
            (self.folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (self.folder / "meta/info.json").write_text(json.dumps(info, indent=2))


def collect(folder: Path, episodes: int, seed: int) -> None:
    dataset, random = Dataset(folder), np.random.default_rng(seed)
    tried = [(instruction, demonstrate(faucet, random)) for instruction, faucet in starts(episodes, [0, seed])]
    # Shuffled, so that the last ones, which training holds out, are of both tasks.
    for index in random.permutation(len(tried)):
        instruction, frames = tried[index]
        if frames:
            dataset.add(instruction, frames)
    dataset.finish()
    print(f"{len(dataset.episodes)} of {episodes} demonstrations succeeded, with {dataset.frames} frames")


def evaluate(port: int, episodes: int, seed: int, swap: bool, animation: Path | None) -> None:
    policy, other = WebsocketClientPolicy("localhost", port), dict(zip(TASKS, reversed(TASKS), strict=True))
    results: dict[str, list[bool]] = {instruction: [] for instruction in TASKS}
    films: dict[str, list[Image.Image]] = {instruction: [] for instruction in TASKS}
    # The first number of the seed keeps these places apart from those of `collect`.
    for episode, (task, faucet) in enumerate(starts(episodes, [1, seed])):
        prompt, is_done = other[task] if swap else task, False
        film = Camera(faucet.env.model, 160) if animation and len(results[task]) < 3 else None
        for step in range(MOST_STEPS):
            picture, hand = faucet.observe()
            request = {"image": picture, "state": hand, "prompt": prompt, "seed": episode * MOST_STEPS + step}
            is_done = faucet.step(policy.infer(request)["actions"][0])
            if film:
                films[task] += [captioned(film.picture(faucet.env.data), prompt)] * (5 if is_done else 1)
            if is_done:
                break
        if film:
            film.close()
        results[task].append(is_done)
    for task, own in [*results.items(), ("both", [result for each in results.values() for result in each])]:
        print(f"{task}: {sum(own)} of {len(own)} ({np.mean(own):.0%})")
    if animation:
        animate(list(films.values()), animation)


def captioned(picture: Pixels, text: str) -> Image.Image:
    image = Image.fromarray(picture)
    ImageDraw.Draw(image).text((4, image.height - 14), text, "white")
    return image


def animate(films: list[list[Image.Image]], path: Path) -> None:
    """Side by side, in one palette, so that what stands still is stored once."""
    frames = [
        Image.fromarray(np.hstack([film[min(time, len(film) - 1)] for film in films]))
        for time in range(max(map(len, films)))
    ]
    palette = frames[len(frames) // 8].quantize(48, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, save_all=True, append_images=rest, duration=2000 // FPS, loop=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    collecting, evaluating = commands.add_parser("collect"), commands.add_parser("evaluate")
    collecting.add_argument("folder", type=Path)
    evaluating.add_argument("--port", type=int, default=8000)
    evaluating.add_argument("--swap", action="store_true", help="give each task the other's instruction")
    evaluating.add_argument("--animation", type=Path, metavar="FILE.gif", help="film the first episodes of each task")
    for command, episodes in (collecting, 240), (evaluating, 50):
        command.add_argument("--episodes", type=int, default=episodes)
        command.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.episodes < len(TASKS):
        parser.error(f"--episodes must be at least {len(TASKS)}, one for each task")
    if arguments.command == "evaluate":
        evaluate(arguments.port, arguments.episodes, arguments.seed, arguments.swap, arguments.animation)
    elif arguments.folder.exists():
        parser.error(f"{arguments.folder} already exists; name a new folder")
    else:
        collect(arguments.folder, arguments.episodes, arguments.seed)


if __name__ == "__main__":
    main()
