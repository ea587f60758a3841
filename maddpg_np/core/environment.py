"""The algorithm's view of an environment: the agents' specs and the result of a step.

A vector environment runs E independent environments with the same N agents. Joint observations
(E, O) and joint actions (E, A) concatenate the agents' float32 vectors in agent order. Continuous
actions are in [-1, 1], and discrete actions are one-hot.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    """The result of one joint action in each environment."""

    reward: np.ndarray  # (E, N) float64.
    next_obs: np.ndarray  # (E, O) The observation that the action produced, before any reset.
    terminated: np.ndarray  # (E, N) The agent reached a terminal state.
    truncated: np.ndarray  # (E, N) The agent reached a time limit.
    active: np.ndarray  # (E, N) The agent acted in this step.
    next_obs_valid: np.ndarray  # (E,) False if the environment did not provide `next_obs`.
    done: np.ndarray  # (E,) The episode ended, and the environment was reset.
    obs: np.ndarray  # (E, O) The observation for the next action, after any reset.
    success: np.ndarray | None = None  # (E,) info["is_success"] where `done`, and else NaN.
    unscored: np.ndarray | None = None  # (E,) The episode began before `reset`, so it has no score.


@dataclass(frozen=True)
class AgentSpec:
    """One agent's observation and action spaces. Agents with equal specs can share parameters."""

    name: str = field(compare=False)
    obs_size: int
    action_size: int
    low: tuple[float, ...] = ()  # Bounds of a continuous action. Empty means [-1, 1].
    high: tuple[float, ...] = ()
    discrete_branches: tuple[int, ...] = ()  # Sizes of the one-hot vectors of a discrete action.
    start: tuple[int, ...] = ()  # The environment's value for index 0 of each branch.
    masked: bool = False  # The observation ends with an action mask, in which 1 means allowed.
    is_symmetric: bool = False  # Observations are mirrored, so all agents have the same role.
    spaces: str = field(default="", compare=False)  # Its Gymnasium spaces as JSON, if it has any.
    agent_type: str = field(default="", compare=False)  # Empty means the name without its number.

    @cached_property
    def branch_slices(self) -> list[slice]:
        return make_slices(self.discrete_branches)

    @property
    def action_mask_slice(self) -> slice:
        """The observation columns that hold the action mask. The slice is empty without a mask."""
        mask_size = self.action_size if self.masked else 0
        return slice(self.obs_size - mask_size, self.obs_size)

    @cached_property
    def bounds(self) -> np.ndarray:
        """The lower and upper action bounds, with shape (2, action_size)."""
        return np.array([self.low or [-1.0], self.high or [1.0]]) * np.ones(self.action_size)

    def unscale_action(self, action: np.ndarray) -> np.ndarray:
        """Convert actions (..., action_size) from [-1, 1] or one-hot to the environment's units."""
        if self.discrete_branches:
            branches = zip(self.branch_slices, self.start, strict=True)
            values = [start + action[..., branch].argmax(axis=-1) for branch, start in branches]
            return values[0] if len(values) == 1 else np.stack(values, axis=-1)
        if not self.low:
            return action
        low, high = self.bounds
        unscaled = (low * (1 - action) + high * (1 + action)) / 2
        return np.minimum(np.maximum(unscaled, low), high)

    def __str__(self) -> str:
        actions = f"{self.action_size} actions"
        if self.discrete_branches:
            branches = zip(self.discrete_branches, self.start, strict=True)
            actions = " and ".join(f"{size} choices from {start}" for size, start in branches)
        if set(self.low) - {-1} or set(self.high) - {1}:
            actions += f" between {self.low} and {self.high}"
        if self.masked:
            actions += " with a mask"
        return f"{self.obs_size} observations and {actions}"


def strip_agent_number(name: str) -> str:
    """Return "adversary" for "adversary_2"."""
    return re.sub(r"[\W_]*\d+$", "", name)


def make_slices(sizes: Iterable[int]) -> list[slice]:
    """Return the slice that each vector occupies when vectors of these sizes are concatenated."""
    offsets = accumulate(sizes, initial=0)
    return [slice(start, stop) for start, stop in pairwise(offsets)]
