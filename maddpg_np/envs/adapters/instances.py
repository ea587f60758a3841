"""Adapters that give one PettingZoo or Gymnasium instance a common interface.

reset() and step() write flat arrays in place. `actions` maps each agent's name to its actions for
all rows, and `row` selects this instance's row of `actions` and of `out`.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.environment import Step, make_slices
from ...errors import MaddpgError
from ..spaces import AgentSpaces, format_one_line, get_action_mask

GYMNASIUM_AGENT = "agent"  # The name of a Gymnasium environment's only agent.


class Instance(ABC):
    """One instance of the user's environment."""

    api_error: str

    def __init__(self, env: Any, use_masks: bool) -> None:
        self.env = env
        self.use_masks = use_masks
        self.episode_seed = 0
        self.episode_length = 0
        self.final_infos: dict[Any, Any] = {}  # By agent, the info that ended its episode.

    @abstractmethod
    def inspect_spaces(self) -> dict[Any, AgentSpaces]:
        """Reset the environment, since some define their spaces only then, and describe them."""

    @abstractmethod
    def reset(self, seed: int, obs: np.ndarray) -> None:
        """Start an episode, and write its first joint observation into `obs` (O,)."""

    @abstractmethod
    def step(self, actions: dict[Any, Any], truncate: bool, out: Step, row: int) -> bool:
        """Fill in the row of `out`, and return whether the episode ended. `truncate` ends it."""

    def get_success(self) -> float:
        """Return the mean info["is_success"] of the finished episode, or NaN if there is none."""
        infos = filter(is_mapping, self.final_infos.values())
        reported = [info.get("is_success") for info in infos]
        values = [np.mean(value) for value in reported if value is not None]
        return float(np.mean(values)) if values else math.nan

    def set_spaces(self, spaces: dict[Any, AgentSpaces]) -> None:
        self.spaces = spaces
        slices = make_slices(each.agent.obs_size for each in spaces.values())
        self.obs_slices = dict(zip(spaces, slices, strict=True))

    def unpack(self, result: Any, count: int, method: str) -> Any:
        if not (isinstance(result, (tuple, list)) and len(result) == count):
            raise MaddpgError(f"{self.api_error}; its {method} does not return {count} values")
        return result

    def write_observation(self, name: Any, observation: Any, info: Any, out: np.ndarray) -> None:
        spaces = self.spaces[name]
        spaces.write_observation(observation, info, out)
        is_unmasked = info and spaces.agent.discrete_branches and not spaces.agent.masked
        if is_unmasked and self.use_masks and get_action_mask(info) is not None:
            remedy = "must come with reset, if only as all ones"
            raise MaddpgError(f"the first action mask of {name} {remedy}")


class GymnasiumInstance(Instance):
    api_error = "the environment must follow Gymnasium's API"

    def inspect_spaces(self) -> dict[Any, AgentSpaces]:
        env = self.env

        def describe(*mask_sources: Any) -> AgentSpaces:
            masked = self.use_masks and has_action_mask(*mask_sources)
            return AgentSpaces.from_gymnasium(
                GYMNASIUM_AGENT, env.observation_space, env.action_space, masked, True
            )

        spaces = describe(*self.unpack(env.reset(seed=0), 2, "reset"))
        if self.use_masks and may_get_mask_later(spaces):
            observation, *_, info = self.unpack(env.step(make_first_action(spaces)), 5, "step")
            spaces = describe(observation, info)
        return {GYMNASIUM_AGENT: spaces}

    def reset(self, seed: int, obs: np.ndarray) -> None:
        observation, info = self.unpack(self.env.reset(seed=seed), 2, "reset")
        self.write_observation(GYMNASIUM_AGENT, observation, info, obs)
        self.check_action_mask(obs)

    def check_action_mask(self, obs: np.ndarray) -> None:
        spaces = self.spaces[GYMNASIUM_AGENT]
        if spaces.agent.masked:
            spaces.check_action_mask(obs)

    def step(self, actions: dict[Any, Any], truncate: bool, out: Step, row: int) -> bool:
        result = self.env.step(actions[GYMNASIUM_AGENT][row])
        observation, reward, terminated, truncated, info = self.unpack(result, 5, "step")
        next_obs = out.next_obs[row]
        self.write_observation(GYMNASIUM_AGENT, observation, info, next_obs)
        out.reward[row, 0] = convert_reward(GYMNASIUM_AGENT, reward)
        out.active[row, 0] = True
        if not (terminated or truncated or truncate):
            self.check_action_mask(next_obs)
            out.obs[row] = next_obs
            return False
        out.terminated[row, 0] = bool(terminated)
        out.truncated[row, 0] = bool(truncated) or truncate
        self.final_infos = {GYMNASIUM_AGENT: info}
        return True


class PettingZooInstance(Instance):
    """Agents may leave env.agents and return. The episode lasts while any agent is active."""

    api_error = (
        "the environment must follow PettingZoo's parallel API: reset(seed, options) returns "
        "observations and infos, and step returns observations, rewards, terminations, truncations "
        "and infos, each a dict by agent"
    )

    def reset_env(self, seed: int) -> tuple[Any, Any]:
        observations, infos = self.unpack(self.env.reset(seed=seed), 2, "reset")
        if not is_mapping(observations):
            raise MaddpgError(f"{self.api_error}; its reset returns a value that is not a dict")
        return observations, infos or {}

    def step_env(self, actions: dict[Any, Any]) -> tuple[Any, ...]:
        *dicts, infos = self.unpack(self.env.step(actions), 5, "step")
        if not all(map(is_mapping, dicts)):
            raise MaddpgError(f"{self.api_error}; its step returns a value that is not a dict")
        return *dicts, infos or {}

    def inspect_spaces(self) -> dict[Any, AgentSpaces]:
        env = self.env
        try:
            inspect.signature(env.reset).bind(seed=0)
        except TypeError:
            raise MaddpgError(f"{self.api_error}; its reset takes no seed") from None
        observations, infos = self.reset_env(0)
        if not len(getattr(env, "possible_agents", ())) or not hasattr(env, "agents"):
            raise MaddpgError("--env must give a ParallelEnv with `possible_agents` and `agents`")

        def describe(observations: Any, infos: Any) -> dict[Any, AgentSpaces]:
            masked = self.use_masks and has_action_mask(*observations.values(), *infos.values())
            return {
                name: AgentSpaces.from_gymnasium(
                    str(name), env.observation_space(name), env.action_space(name), masked, False
                )
                for name in env.possible_agents
            }

        spaces = describe(observations, infos)
        if self.use_masks and any(map(may_get_mask_later, spaces.values())):
            actions = {name: make_first_action(spaces[name]) for name in env.agents}
            observations, *_, infos = self.step_env(actions)
            spaces = describe(observations, infos)
        return spaces

    def reset(self, seed: int, obs: np.ndarray) -> None:
        observations, infos = self.reset_env(seed)
        self.finished_agents: set[Any] = set()  # Their episode ended, but env.agents lists them.
        self.final_infos = {}
        obs[:] = 0
        self.write_observations(observations, infos, obs)
        self.update_active_agents(observations, obs)

    def write_observations(self, observations: Any, infos: Any, obs: np.ndarray) -> None:
        for name, obs_slice in self.obs_slices.items():
            if name in observations:
                self.write_observation(name, observations[name], infos.get(name), obs[obs_slice])

    def update_active_agents(self, observations: Any, obs: np.ndarray) -> None:
        """Find the agents that act in the next step, and zero the others' observations."""
        listed = set(self.env.agents)
        if unknown_agents := listed - self.spaces.keys():
            raise MaddpgError(f"{unknown_agents.pop()} is in `agents` but not in `possible_agents`")
        self.finished_agents &= listed
        self.active_agents = listed - self.finished_agents
        for name, spaces in self.spaces.items():
            if name not in self.active_agents:
                obs[self.obs_slices[name]] = 0
            elif spaces.agent.masked:
                if name not in observations:
                    raise MaddpgError(f"{name} must act, but got no observation or action mask")
                spaces.check_action_mask(obs[self.obs_slices[name]])

    def step(self, actions: dict[Any, Any], truncate: bool, out: Step, row: int) -> bool:
        observations, rewards, terminations, truncations, infos = self.step_env(
            {name: actions[name][row] for name in self.spaces if name in self.active_agents}
        )
        listed = set(self.env.agents)
        for agent_index, name in enumerate(self.spaces):
            if name in rewards and name not in self.finished_agents:
                out.reward[row, agent_index] = convert_reward(name, rewards[name])
            if name not in self.active_agents:
                continue
            out.active[row, agent_index] = True
            truncated = truncate or bool(truncations.get(name))
            left_without_flag = not truncated and name not in listed
            terminated = left_without_flag or bool(terminations.get(name))
            if terminated or truncated:
                out.terminated[row, agent_index] = terminated
                out.truncated[row, agent_index] = truncated
                out.next_obs_valid[row] &= terminated or name in observations
                self.finished_agents.add(name)
                self.final_infos[name] = infos.get(name)
        self.write_observations(observations, infos, out.next_obs[row])
        out.obs[row] = out.next_obs[row]
        self.update_active_agents(observations, out.obs[row])
        if self.active_agents and (terminations.get("__all__") or truncations.get("__all__")):
            raise MaddpgError(f"{self.api_error}; it ends episodes by `__all__`, not by agent")
        return truncate or not self.active_agents


def is_mapping(value: Any) -> bool:
    return type(value) is dict or isinstance(value, Mapping)  # The first test is much faster.


def has_action_mask(*observations_and_infos: Any) -> bool:
    return any(get_action_mask(value) is not None for value in observations_and_infos)


def may_get_mask_later(spaces: AgentSpaces) -> bool:
    """Some environments return their first action mask from step() and not from reset()."""
    return bool(spaces.agent.discrete_branches) and not spaces.agent.masked


def make_first_action(spaces: AgentSpaces) -> Any:
    return spaces.convert_actions(np.zeros((1, spaces.agent.action_size)))[0]


def convert_reward(name: Any, reward: Any) -> float:
    if isinstance(reward, (float, int, np.floating)):
        return float(reward)
    value = np.asarray(reward)
    if value.size != 1 or value.dtype.kind not in "biuf":
        text = format_one_line(reward)
        raise MaddpgError(f"the reward of {name} must be one number, not {text:.80}")
    return float(value.item())
