"""One court as a PettingZoo ParallelEnv."""

import secrets
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv

from .env import AGENTS, Courts
from .physics import OBS_SIZE


class TennisParallelEnv(ParallelEnv):
    metadata: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "name": "tennis_v0",
        "render_modes": ["human", "rgb_array"],
        "render_fps": 10,
        "is_parallelizable": True,
    }

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be None, human or rgb_array, not {render_mode!r}")
        self.render_mode = render_mode
        self.possible_agents = list(AGENTS)
        self.agents: list[str] = []
        self.observation_spaces = {a: Box(-np.inf, np.inf, (OBS_SIZE,)) for a in AGENTS}
        self.action_spaces = {a: Box(-1, 1, (2,)) for a in AGENTS}
        self.state_space = Box(-np.inf, np.inf, (len(AGENTS) * OBS_SIZE,))
        self.court = Courts([secrets.randbits(32)])  # Replaced if reset() receives a seed.
        self.window: Any = None
        if render_mode:
            from .render import Renderer
            from .window import Window

            self.renderer = Renderer()
            self.window = Window(self.metadata["render_fps"]) if render_mode == "human" else None

    def observation_space(self, agent: str) -> Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Box:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """Start the next episode on this court or, with a seed, on a new court."""
        if seed is not None:
            self.court = Courts([seed])
        self.agents = list(AGENTS)
        obs = self.court.reset()[0]
        if self.render_mode:
            state = self.court.state[0]
            positions = np.stack([state["x"], state["y"]], 1).tolist()
            self.renderer.trail.clear()
            self.frame = self.renderer.render_frame(positions, hit_count=0)
        self.obs = obs.copy()
        if self.window:
            self.render()
        return dict(zip(AGENTS, obs, strict=True)), {agent: {} for agent in AGENTS}

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        if not self.agents:
            raise ValueError("no episode is in progress; call reset() first")
        right, left = AGENTS
        obs, *results = self.court.step([[actions[right], actions[left]]])
        [reward], [terminated], [truncated] = (array.tolist() for array in results)
        if terminated[0] or truncated[0]:
            self.agents = []
        if self.render_mode:
            self.frame = self.renderer.render_step(self.court.state[0])[-1]
        self.obs = obs.copy()
        if self.window:
            self.render()
        return (
            {right: obs[0, 0], left: obs[0, 1]},
            {right: reward[0], left: reward[1]},
            {right: terminated[0], left: terminated[1]},
            {right: truncated[0], left: truncated[1]},
            {right: {}, left: {}},
        )

    def render(self) -> np.ndarray | None:
        """Return the frame in rgb_array mode. In human mode, reset() and step() show it."""
        if self.window:
            self.window.show(self.frame)
        return np.array(self.frame) if self.render_mode == "rgb_array" else None

    def state(self) -> np.ndarray:
        """Return both agents' observations concatenated, for a centralized critic."""
        return self.obs.flatten()

    def close(self) -> None:
        if self.window:
            self.window.close()
