"""The vector environment interface, and the properties that an environment declares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..core.environment import AgentSpec, Step, make_slices
from ..defaults import EnvProperties
from ..errors import MaddpgError
from ..values import Settings
from .scoring import MEAN_RETURN, Scoring

MAX_EPISODE_STEPS = 10_000  # Longer episodes are truncated, so that every episode gets a score.
FLOAT32_MAX = float(np.finfo(np.float32).max)

ActorLayers = list[tuple[np.ndarray, np.ndarray]]  # The weights and bias of each dense layer.


class Episode(NamedTuple):
    initial_obs: np.ndarray  # (O,)
    rewards: np.ndarray  # (length, N)
    success: float = math.nan  # info["is_success"], or NaN if it is not reported.


class VectorEnv(ABC):
    """`num_envs` independent environments with the same agents, which reset automatically.

    An implementation never modifies an array after returning it.
    """

    agents: list[AgentSpec]
    num_envs: int
    scoring: Scoring = MEAN_RETURN
    default_overrides: ClassVar[Settings] = {}  # Values that replace those in DEFAULTS.
    is_competitive = False  # Whether teams play against each other, regardless of their returns.
    is_reproducible = True  # False if probes with equal seeds and actions gave unequal episodes.
    num_eval_envs = 1
    eval_step_ratio = 0.3  # Maximum evaluation steps per training step.
    display_name = "in the environment"
    startup_message = ""  # Printed when training starts.
    resume_warning = ""  # Printed on resume: the state that load_state_dict() cannot restore.
    source_bytes = b""  # The user's source code, to detect edits.
    fps = 10.0  # Frame rate of render_frames().

    @property
    def properties(self) -> EnvProperties:
        action_sizes = [agent.action_size for agent in self.agents if not agent.discrete_branches]
        return EnvProperties(
            self.default_overrides | {"courts": self.num_envs}, max(action_sizes, default=0)
        )

    @abstractmethod
    def reset(self, seed: int) -> np.ndarray:
        """Start a new episode in every environment, and return the observations (E, O)."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Step:
        """Apply the joint actions (E, A), and reset the environments whose episode ends."""

    def make_compiled_rollout(
        self, actors: list[ActorLayers], seed: int
    ) -> Iterator[Episode] | None:
        """Return consecutive episodes of environment 0 if compiled code can run them, else None.

        `actors` holds one shared actor or one per agent, with ReLU layers and a tanh output.
        """
        return None

    def render_frames(self) -> list[Any]:
        """Return the last step of environment 0 as Pillow images."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """Return the arrays that load_state_dict() needs."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> np.ndarray:
        """Restore `state`, or reset where that is impossible, and return the observations."""
        return self.reset(0)

    def close(self) -> None:  # noqa: B027 (optional to override)
        """Release processes and windows."""

    def allocate_step(self, row_count: int) -> Step:
        """Return a Step of zeros, with next_obs_valid set, for step() to fill in."""
        agent_shape = row_count, len(self.agents)
        obs_shape = row_count, sum(agent.obs_size for agent in self.agents)
        return Step(
            reward=np.zeros(agent_shape),
            next_obs=np.zeros(obs_shape, np.float32),
            terminated=np.zeros(agent_shape, bool),
            truncated=np.zeros(agent_shape, bool),
            active=np.zeros(agent_shape, bool),
            next_obs_valid=np.ones(row_count, bool),
            done=np.zeros(row_count, bool),
            obs=np.zeros(obs_shape, np.float32),
        )

    def check_finite(self, quantity: str, values: np.ndarray) -> None:
        """Raise an error that names the agent if joint `values` (E, ...) are not finite float32."""
        if np.vdot(values, values) < FLOAT32_MAX:  # Fast path. Large finite values also miss it.
            return
        sizes = {
            "observation": [agent.obs_size for agent in self.agents],
            "action": [agent.action_size for agent in self.agents],
            "reward": [1] * len(self.agents),
        }
        for agent, columns in zip(self.agents, make_slices(sizes[quantity]), strict=True):
            if not (np.abs(values[:, columns]) <= FLOAT32_MAX).all():
                raise MaddpgError(f"the {quantity} of {agent.name} is NaN or infinite")


def add_finite_checks(env: VectorEnv) -> None:
    """Wrap env.reset() and env.step() so that they reject NaN and infinity, like VecCheckNan."""
    reset_unchecked = env.reset
    step_unchecked = env.step

    def reset_checked(seed: int) -> np.ndarray:
        obs = reset_unchecked(seed)
        env.check_finite("observation", obs)
        return obs

    def step_checked(actions: np.ndarray) -> Step:
        env.check_finite("action", actions)
        step = step_unchecked(actions)
        env.check_finite("reward", step.reward)
        env.check_finite("observation", step.next_obs)
        if step.obs is not step.next_obs:
            env.check_finite("observation", step.obs)
        return step

    env.reset = reset_checked  # type: ignore[method-assign]
    env.step = step_checked  # type: ignore[method-assign]
