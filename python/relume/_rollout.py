"""A policy in a Gymnasium environment. Gymnasium itself is never imported."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat, TypeAlias

from ._errors import InputError
from ._policy import Episode, Inputs

if TYPE_CHECKING:
    from ._arrays import Floats
    from ._policy import Images, Proprio

    Observe: TypeAlias = Callable[[Any], tuple[Images, Proprio | None]]

STATE_KEYS = ("proprio", "state", "agent_pos")


class Environment(Protocol):
    """What a rollout needs of a `gymnasium.Env`."""

    def reset(self, *, seed: int | None = None) -> tuple[Any, Mapping[str, Any]]: ...
    def step(self, action: Floats, /) -> tuple[Any, SupportsFloat, bool, bool, Mapping[str, Any]]: ...
    def render(self) -> object: ...


@dataclass(frozen=True)
class Rollout:
    """How one episode in an environment went."""

    success: bool
    """Whether any step's `info` had a true `success` or `is_success`."""
    reward: float
    """The sum over all steps."""
    actions: Floats
    """[steps, dim]: what the environment was given."""
    terminated: bool
    """Whether the environment ended it, and no limit on its steps did."""


def roll_out(
    episode: Episode, inputs: Inputs, env: Environment, observe: Observe | None, seed: int | None, max_steps: int
) -> Rollout:
    import numpy as np

    if max_steps < 1:
        raise InputError("max_steps must be at least 1")
    space = getattr(env, "action_space", None)
    observation, _ = env.reset(seed=seed)
    actions: list[Floats] = []
    total, success, terminated, truncated = 0.0, False, False, False
    while len(actions) < max_steps and not (terminated or truncated):
        action = episode.step(*(observe(observation) if observe else _observe(inputs, env, observation))).next
        if space is not None and hasattr(space, "low"):
            if space.shape != action.shape:
                raise InputError(f"the environment's actions are {space.shape}, and the policy's {action.shape}")
            action = np.clip(action, space.low, space.high).astype(np.float32)
        actions.append(action)
        observation, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        success |= bool(info.get("success") or info.get("is_success"))
    return Rollout(success, total, np.stack(actions), bool(terminated))


def _observe(inputs: Inputs, env: Environment, observation: Any) -> tuple[Images, Proprio | None]:  # noqa: ANN401
    """Finds the pictures and the state under the names that Octo's and LeRobot's environments give them."""
    import numpy as np

    if not isinstance(observation, Mapping):
        observation = {"pixels" if np.ndim(observation) == 3 else "state": observation}
    pixels = observation.get("pixels")
    named = {**observation, **pixels} if isinstance(pixels, Mapping) else observation
    images = {name: named[key] for name in inputs.cameras for key in (name, f"image_{name}") if key in named}
    if inputs.cameras and not images:
        picture: Any = env.render() if pixels is None else pixels
        if picture is None or isinstance(picture, Mapping):
            raise InputError(
                f"the environment shows none of the cameras {inputs.cameras}; "
                'make it with render_mode="rgb_array", or pass observe'
            )
        images[inputs.cameras[0]] = picture
    if inputs.proprio.keys() <= observation.keys():
        return images, {name: observation[name] for name in inputs.proprio}
    return images, next((observation[key] for key in STATE_KEYS if key in observation), None)
