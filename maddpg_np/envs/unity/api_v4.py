"""The Udacity course's Tennis build, which uses ML-Agents 0.4 (API-4)."""

from typing import Any

import numpy as np

from ...core.environment import Step
from ...defaults import UNITY_TENNIS_DEFAULTS
from ...errors import MaddpgError
from ..scoring import COURSE_SCORE
from ..tennis import TENNIS_AGENTS
from .messages import CONTINUOUS_SPACE, EXTERNAL_BRAIN, RESET_COMMAND, UnityMessage
from .player import Player, UnityEnv


class UnityApi4Env(UnityEnv):
    agents = TENNIS_AGENTS
    num_envs = 1
    scoring = COURSE_SCORE
    default_overrides = UNITY_TENNIS_DEFAULTS
    eval_step_ratio = 1

    def __init__(self, player: Player, first_request: bytes, seed: int) -> None:
        self.player = player
        academy = player.decode_output(UnityMessage, first_request).rl_initialization_output
        if academy.version != "API-4":
            raise MaddpgError(
                f"the build uses protocol {academy.version!r}, not API-4 or 1.x; download "
                "Tennis from the Udacity course (deep-reinforcement-learning, p3_collab-compet)"
            )
        brains = [brain for brain in academy.brain_parameters if brain.brain_type == EXTERNAL_BRAIN]
        if len(brains) != 1:
            raise MaddpgError(f"the build has {len(brains)} external brains, but Tennis has 1")
        [brain] = brains
        obs_size = brain.vector_observation_size * brain.num_stacked_vector_observations
        space = "continuous" if brain.vector_action_space_type == CONTINUOUS_SPACE else "discrete"
        if (obs_size, brain.vector_action_size, space) != (24, 2, "continuous"):
            sizes = f"{obs_size} observations and {brain.vector_action_size} {space} actions"
            raise MaddpgError(f"{brain.brain_name} has {sizes}, but Tennis has {TENNIS_AGENTS[0]}")
        self.brain_name = brain.brain_name
        self.agent_ids: list[int] = []
        player.exchange(UnityMessage, rl_initialization_input={"seed": seed})

    def exchange(self, **rl_input: Any) -> tuple[np.ndarray, list[Any]]:
        """Send a UnityRLInput. Return the next observations (1, 48) and both AgentInfoProtos."""
        entries = self.player.exchange(UnityMessage, rl_input=rl_input).rl_output.agentInfos
        infos = [info for e in entries if e.key == self.brain_name for info in e.value.value]
        observations = [list(info.stacked_vector_observation) for info in infos]
        if (sizes := [len(obs) for obs in observations]) != [24, 24]:
            raise MaddpgError(f"the build sent observations of sizes {sizes}, not [24, 24]")
        agent_ids = [info.id for info in infos]  # The player matches actions to agents by index.
        if self.agent_ids and agent_ids != self.agent_ids:
            raise MaddpgError(f"the build's agent ids changed from {self.agent_ids} to {agent_ids}")
        self.agent_ids = agent_ids
        return np.array(observations, np.float32).reshape(1, -1), infos

    def reset(self, seed: int) -> np.ndarray:
        return self.exchange(command=RESET_COMMAND, is_training=not self.player.show)[0]

    def step(self, actions: np.ndarray) -> Step:
        action_list = {"value": [{"vector_actions": row} for row in actions.reshape(2, 2).tolist()]}
        obs, infos = self.exchange(agent_actions=[{"key": self.brain_name, "value": action_list}])
        done = any(info.done for info in infos)
        truncated = any(info.max_step_reached for info in infos)
        # With `done`, `obs` already belongs to the next episode. A terminal transition does not
        # bootstrap from it, and a truncated one has no valid next observation.
        return Step(
            reward=np.array([[info.reward for info in infos]]),
            next_obs=obs,
            terminated=np.full((1, 2), done and not truncated),
            truncated=np.full((1, 2), truncated),
            active=np.full((1, 2), True),
            next_obs_valid=np.array([not truncated]),
            done=np.array([done]),
            obs=self.reset(0) if done else obs,
        )
