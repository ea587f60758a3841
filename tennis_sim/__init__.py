"""A reimplementation of Udacity's build of Unity's Tennis. It does not import maddpg_np."""

from typing import Any

from .env import AGENTS, Courts

__all__ = ["AGENTS", "Courts", "parallel_env"]


def parallel_env(render_mode: str | None = None) -> Any:
    """Return one court as a PettingZoo ParallelEnv."""
    try:
        from .parallel import TennisParallelEnv
    except ModuleNotFoundError as error:
        raise ImportError('in a clone of maddpg-np, run: pip install ".[pettingzoo]"') from error
    return TennisParallelEnv(render_mode)
