"""Exploration noise for the joint actions of every environment."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from .environment import AgentSpec
from .state import StateDict, load_array


class ActionNoise:
    """Ornstein-Uhlenbeck noise for continuous actions, and Gumbel noise for discrete logits.

    The continuous noise is temporally correlated, as in the DDPG paper, because the effects of
    independent noise mostly cancel over consecutive steps.
    """

    def __init__(self, agents: Sequence[AgentSpec], num_envs: int, rng: Generator) -> None:
        is_discrete = [bool(agent.discrete_branches) for agent in agents]
        self.is_logit = np.repeat(is_discrete, [agent.action_size for agent in agents])
        self.has_logits = any(is_discrete)
        self.normal = np.zeros((num_envs, len(self.is_logit)), np.float32)
        self.gumbel = np.zeros_like(self.normal)
        self.update_state(0, rng)

    def update_state(self, correlation: float, rng: Generator) -> None:
        """Advance one step. The normal noise keeps a standard deviation of 1."""
        innovation = rng.standard_normal(self.normal.shape, np.float32)
        self.normal = correlation * self.normal + math.sqrt(1 - correlation**2) * innovation
        if self.has_logits:
            self.gumbel[:] = rng.gumbel(size=self.gumbel.shape)

    def get_scaled_noise(self, std: float) -> np.ndarray:
        """Return the noise (E, A). `std` applies to the continuous actions only."""
        noise = std * self.normal
        return np.where(self.is_logit, self.gumbel, noise) if self.has_logits else noise

    def state_dict(self) -> StateDict:
        return {"normal": self.normal, "gumbel": self.gumbel}

    def load_state_dict(self, state: StateDict) -> None:
        load_array(self.normal, state, "normal")
        load_array(self.gumbel, state, "gumbel")
