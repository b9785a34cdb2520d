"""relume on a Ray cluster: stages for Ray Data, and data-parallel training. It needs `pip install "relume[ray]"`.

Ray schedules and retries, and Gloo sums the gradients. Every path must mean the same on every node.
"""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError('relume.ray needs Ray; install it with: pip install "relume[ray]"', name="ray")

from ._stages import embed, generate, score
from ._training import train

__all__ = ["embed", "generate", "score", "train"]
