"""MADDPG (Lowe et al., 2017): decentralized actors, trained with centralized critics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from ..config import Config
from ..errors import MaddpgError
from .batch import Batch
from .environment import AgentSpec, Step, strip_agent_number
from .learner import Learner
from .normalizer import ObservationNormalizer
from .replay import Transitions
from .state import StateDict, collect_state, load_components


def make_sharing_groups(agents: Sequence[AgentSpec], share: bool | None) -> list[list[int]]:
    """Return the groups of agent indices that share parameters.

    `share` is True for one group, False for a group per agent, and None for a group per agent type.
    """
    groups: dict[object, list[int]] = {}
    for index, agent in enumerate(agents):
        if share and agent != agents[0]:
            specs = f"{agents[0].name} has {agents[0]}, and {agent.name} has {agent}"
            raise MaddpgError(f"--share needs equal spaces, but {specs}")
        agent_type = agent.agent_type or strip_agent_number(agent.name)
        key = {True: "all", False: index, None: (agent, agent_type)}[share]
        groups.setdefault(key, []).append(index)
    return list(groups.values())


class Maddpg:
    """The learners of all agents. Its methods take and return joint observations and actions."""

    def __init__(
        self, config: Config, agents: Sequence[AgentSpec], rng: Generator, dtype: type = np.float32
    ) -> None:
        self.config = config
        self.agents = agents
        self.action_size = sum(agent.action_size for agent in agents)
        groups = make_sharing_groups(agents, config.share)
        self.learners = [Learner(config, agents, group, rng, dtype) for group in groups]
        # Each sampled transition gives a learner one batch row for each agent in its group.
        self.sample_size = math.ceil(config.batch_size / max(map(len, groups)))
        self.normalizer = ObservationNormalizer(agents, groups)
        self.updates = 0

    def act(self, obs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """Return actions (E, A) for observations (E, O) and any exploration noise (E, A)."""
        obs = self.normalizer.normalize(obs)
        joint_action = np.empty((len(obs), self.action_size), obs.dtype)
        for learner in self.learners:
            builder = learner.batch_builder
            group_noise = None if noise is None else builder.select_action(noise)
            action = learner.actor.act(builder.select_obs(obs), group_noise)
            builder.write_action(action, joint_action)
        return joint_action

    def update_normalizer(self, obs: np.ndarray, step: Step) -> None:
        """Add the observations of a step that the networks will see to the running statistics."""
        self.normalizer.update(obs, step.active)
        is_bootstrapped = step.active & ~step.terminated & step.next_obs_valid[:, None]
        self.normalizer.update(step.next_obs, is_bootstrapped)
        self.normalizer.refit()

    def compute_target_actions(self, next_obs: np.ndarray, rng: Generator) -> np.ndarray:
        """Return a' = mu'(o') for all agents, (S, A). Each is part of the others' next context."""
        joint_action = np.empty((len(next_obs), self.action_size), next_obs.dtype)
        for learner in self.learners:
            builder = learner.batch_builder
            action = learner.target_actor.sample_action(builder.select_obs(next_obs), rng)
            builder.write_action(action, joint_action)
        return joint_action

    def build_batches(self, sample: Transitions, rng: Generator) -> list[Batch]:
        """Normalize one replay sample, and return a batch of it for each learner."""
        obs = self.normalizer.normalize(sample.obs)
        next_obs = self.normalizer.normalize(sample.next_obs)
        sample = sample._replace(obs=obs, next_obs=next_obs)
        next_action = self.compute_target_actions(next_obs, rng)
        return [
            learner.batch_builder.build_batch(sample, next_action, self.config.batch_size, rng)
            for learner in self.learners
        ]

    @np.errstate(all="ignore")  # Adam detects NaN, so NumPy's warnings would only repeat the error.
    def update(self, sample: Transitions, decay_factor: float, rng: Generator) -> None:
        """Take one gradient step in every learner. `decay_factor` falls from 1 to 0 over a run."""
        for learner, batch in zip(self.learners, self.build_batches(sample, rng), strict=True):
            try:
                learner.update(batch, decay_factor, rng)
            except FloatingPointError:
                name = learner.actor.agent.name
                raise MaddpgError(f"a weight of {name} is NaN or infinite") from None
        self.updates += 1

    def get_components(self) -> dict[str, Any]:
        learners = {f"learners.{index}": learner for index, learner in enumerate(self.learners)}
        return {**learners, "normalizer": self.normalizer}

    def state_dict(self) -> StateDict:
        return {"updates": self.updates} | collect_state(self.get_components())

    def load_state_dict(self, state: StateDict) -> None:
        self.updates = int(state["updates"])
        load_components(self.get_components(), state)
