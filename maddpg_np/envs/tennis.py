"""The Tennis simulator as a VectorEnv."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tennis_sim.env import AGENTS, Courts, generate_episodes

from ..core.environment import AgentSpec, Step
from ..defaults import TENNIS_DEFAULTS
from ..errors import MaddpgError
from .base import ActorLayers, Episode, VectorEnv
from .scoring import COURSE_SCORE

TENNIS_AGENTS = [
    AgentSpec(name, obs_size=24, action_size=2, is_symmetric=True, agent_type="racket")
    for name in AGENTS
]


class TennisEnv(VectorEnv):
    scoring = COURSE_SCORE
    default_overrides = TENNIS_DEFAULTS
    display_name = "in the simulator"
    num_eval_envs = 16  # For the baselines. A policy is evaluated by the compiled rollout.
    eval_step_ratio = math.inf
    fps = 25.0

    def __init__(self, num_envs: int | None = None) -> None:
        self.agents = TENNIS_AGENTS
        self.num_envs = num_envs or TENNIS_DEFAULTS["courts"]
        self.active = np.ones((self.num_envs, 2), bool)
        self.next_obs_valid = np.ones(self.num_envs, bool)
        self.none_done = np.zeros(self.num_envs, bool)

    def reset(self, seed: int) -> np.ndarray:
        self.simulator = Courts(np.random.SeedSequence(seed).generate_state(self.num_envs))
        return self.simulator.reset().reshape(self.num_envs, -1)

    def step(self, actions: np.ndarray) -> Step:
        next_obs, reward, terminated, truncated = self.simulator.step(actions.reshape(-1, 2, 2))
        obs = next_obs = next_obs.reshape(self.num_envs, -1)
        done = self.none_done
        if np.count_nonzero(terminated) or np.count_nonzero(truncated):
            done = terminated[:, 0] | truncated[:, 0]
            # As in the course's training loop, every episode begins with a reset.
            obs = self.simulator.reset(done).reshape(self.num_envs, -1)
        return Step(
            reward, next_obs, terminated, truncated, self.active, self.next_obs_valid, done, obs
        )

    def make_compiled_rollout(self, actors: list[ActorLayers], seed: int) -> Iterator[Episode]:
        [court_seed] = np.random.SeedSequence(seed).generate_state(1)
        try:
            for initial_obs, rewards in generate_episodes(actors[0], actors[-1], court_seed):
                yield Episode(initial_obs.ravel(), rewards)
        except ValueError as error:
            raise MaddpgError(f"cannot evaluate the policy: {error}") from None

    @cached_property
    def renderer(self) -> Any:
        from tennis_sim.render import Renderer  # Pillow is needed only here.

        return Renderer()

    def render_frames(self) -> list[Any]:
        return self.renderer.render_step(self.simulator.state[0])

    def state_dict(self) -> dict[str, Any]:
        return {"courts": self.simulator.state}

    def load_state_dict(self, state: dict[str, Any]) -> np.ndarray:
        self.reset(0)
        self.simulator.state[:] = state["courts"]
        return self.simulator.observe().reshape(self.num_envs, -1)
