"""Batches of environments, samples, depth, and rollouts in Gymnasium."""

from typing import Any

import gymnasium
import numpy as np
import pytest
from numpy.typing import NDArray

import relume
from cases import path_of

PICTURES = np.random.default_rng(0).integers(0, 256, (4, 2, 12, 16, 3), np.uint8)
GOALS = PICTURES[3]


def load(case: str) -> relume.Model:
    return relume.load(path_of(case), tokenizer=False)


def test_each_environment_of_a_batch_acts_as_it_would_alone() -> None:
    policy = load("octo-15-wrist-goal-padded")
    batch = policy.episodes(goals=GOALS, dataset="short_arm", seed=3, execute=2)
    alone = [policy.episode(goal=goal, dataset="short_arm", seed=3 + i, execute=2) for i, goal in enumerate(GOALS)]
    for step, frames in enumerate(PICTURES):
        if step == 1:
            batch.reset(1)
            alone[1].reset(goal=GOALS[1])
        wrongs: list[Any] = [frames[:1], {"primary": frames, "wrist": frames[:1]}, [frames[0], {}], "frame.png"]
        for wrong in wrongs:
            with pytest.raises(relume.InputError):
                batch.step(wrong)
        actions = batch.step({"primary": frames, "wrist": frames[::-1]})
        assert actions.next.shape == (2, 5)
        for i, episode in enumerate(alone):
            own = episode.step({"primary": frames[i], "wrist": frames[1 - i]})
            np.testing.assert_array_equal(actions.next[i], own.next)
            np.testing.assert_array_equal(actions.chunk[i], own.chunk[: actions.chunk.shape[1]])
            np.testing.assert_array_equal(batch.sample(4)[i], episode.sample(4))
    with pytest.raises(relume.InputError, match="none is number 2"):
        batch.reset(2)
    with pytest.raises(relume.InputError, match="for each environment"):
        policy.episodes("one text")


def test_samples_differ_and_need_an_observation() -> None:
    episode = load("octo-15-wrist-goal-padded").episode(goal=GOALS[0], dataset="short_arm")
    with pytest.raises(relume.InputError, match="observed nothing"):
        episode.sample(2)
    chunk = episode.step(GOALS[1]).chunk
    np.testing.assert_array_equal(episode.sample(1), [chunk])
    samples = episode.sample(8)
    assert samples.shape == (8, *chunk.shape)
    assert len(np.unique(samples, axis=0)) == 8
    with pytest.raises(relume.InputError, match="from 1 to"):
        episode.sample(-1)


def test_depth_is_floats_and_the_state_may_come_in_parts() -> None:
    policy, depth = load("octo-stacked-bins"), np.linspace(0, 200, 12 * 16).reshape(12, 16)

    def act(depth: NDArray[Any], proprio: list[int] | dict[str, list[int]]) -> NDArray[np.float32]:
        images = {"primary": GOALS[0], "wrist": GOALS[1], "depth_primary": depth}
        return policy.act(images, goal=GOALS[0], proprio=proprio).chunk

    whole = act(depth, [0, 0, 0, 1, -1])
    np.testing.assert_array_equal(act(depth[..., None], {"joints": [1, -1], "proprio": [0, 0, 0]}), whole)
    assert not np.array_equal(act(depth[::-1], [0, 0, 0, 1, -1]), whole)
    with pytest.raises(relume.InputError, match="give floats"):
        act(GOALS[0], [0, 0, 0, 1, -1])
    with pytest.raises(relume.InputError, match="'joints': 2"):
        act(depth, {"joints": [1], "proprio": [0, 0, 0, 0]})


class Slides(gymnasium.Env[Any, NDArray[np.float32]]):
    """Shows a picture and a state at each step, as `kind` says. It succeeds in the second, and ends after the third."""

    def __init__(self, kind: str) -> None:
        self.action_space = gymnasium.spaces.Box(-0.3, 0.3, (14,))
        self.kind, self.time = kind, 0

    def observation(self) -> Any:  # noqa: ANN401
        picture, state = self.render(), np.full(14, self.time / 2)
        return {
            "octo": {"image_primary": picture, "proprio": state},
            "lerobot": {"pixels": picture, "agent_pos": state},
            "rendered": state,
            "own": (state, picture),
        }[self.kind]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        return self.observation(), {}

    def step(self, action: NDArray[np.float32]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        assert self.action_space.contains(action)
        self.time += 1
        return self.observation(), 0.5, self.time == 3, False, {"success": self.time == 2}

    def render(self) -> Any:  # noqa: ANN401
        return PICTURES[self.time, 0]


@pytest.mark.parametrize("kind", ["octo", "lerobot", "rendered", "own"])
def test_a_rollout_is_the_loop_that_one_would_write(kind: str) -> None:
    policy, env = load("octo-10-proprio-l1-goal"), Slides(kind)
    episode = policy.episode(goal=GOALS[0])
    expected = np.clip([episode.step(PICTURES[time, 0], np.full(14, time / 2)).next for time in range(3)], -0.3, 0.3)
    observe = (lambda pair: (pair[1], pair[0])) if kind == "own" else None
    rollout = policy.rollout(env, goal=GOALS[0], observe=observe, seed=7)
    np.testing.assert_array_equal(rollout.actions, expected)
    assert (rollout.success, rollout.reward, rollout.terminated, env.np_random_seed) == (True, 1.5, True, 7)
    short = policy.rollout(env, goal=GOALS[0], observe=observe, max_steps=1)
    assert (short.success, len(short.actions), short.terminated) == (False, 1, False)


def test_a_rollout_refuses_another_action_space() -> None:
    env = Slides("octo")
    env.action_space = gymnasium.spaces.Box(-1, 1, (4,))
    with pytest.raises(relume.InputError, match=r"actions are \(4,\)"):
        load("octo-10-proprio-l1-goal").rollout(env, goal=GOALS[0])
