"""Builds of ML-Agents Release 1 or later (communicator API 1.x)."""

import math
import struct
import uuid
from typing import Any

import numpy as np

from ...core.environment import AgentSpec, Step, make_slices
from ...errors import MaddpgError
from ..base import MAX_EPISODE_STEPS
from .agent_slots import AgentInfo, AgentSlot, AgentSlots, strip_team
from .messages import CONTINUOUS_SPACE, RESET_COMMAND, UnityMessageProto
from .player import Player, UnityEnv

DISCOVERY_STEPS = 20  # Every agent of the scene must request a decision within these exchanges.
MAX_STEPS_WITHOUT_DECISION = 1000
CAPABILITIES = (
    "baseRLCapabilities concatenatedPngObservations compressedChannelMapping hybridActions "
    "variableLengthObservation multiAgentGroups"
)
TRAINER_PARAMETERS = {  # Those of mlagents-envs 0.28.0.
    "communication_version": "1.5.0",
    "package_version": "0.28.0",
    "capabilities": dict.fromkeys(CAPABILITIES.split(), True),
}
ENGINE_CHANNEL_ID = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
TIME_SCALE, TARGET_FRAME_RATE, CAPTURE_FRAME_RATE = 2, 3, 4  # The channel's ConfigurationType.


class MLAgentsEnv(UnityEnv):
    """A step lasts until agents request decisions. An environment's episode ends when each of its
    agents has ended one.

    An agent that is disabled early stays active, with zero observations, until its group's episode
    ends. It receives the group rewards, to which its last actions may have contributed.
    """

    eval_step_ratio = 0.5

    def __init__(self, player: Player, first_request: bytes, seed: int, num_areas: int) -> None:
        self.player = player
        academy = player.decode_output(UnityMessageProto, first_request).rl_initialization_output
        if not (version := academy.communication_version).startswith("1."):
            raise MaddpgError(f"the build uses protocol {version!r}, not 1.x or API-4; rebuild it")
        parameters = TRAINER_PARAMETERS | {"seed": seed, "num_areas": num_areas}
        player.exchange(UnityMessageProto, rl_initialization_input=parameters)
        self.brains: dict[str, Any] = {}  # BrainParametersProto by behavior.
        self.behavior_by_id: dict[int, str] = {}
        side_channel = encode_engine_configuration(real_time=player.show)
        messages = [self.exchange({"command": RESET_COMMAND, "side_channel": side_channel})]
        while len(messages) < DISCOVERY_STEPS:
            messages.append(self.exchange(self.make_noop_input(messages[-1])))
        self.slots = AgentSlots(messages, num_areas)
        self.num_envs = self.slots.num_envs
        self.agents = [
            self.make_agent_spec(name, *self.slots.info_by_role[role])
            for name, role in zip(self.slots.make_agent_names(), self.slots.roles, strict=True)
        ]
        self.obs_sizes = [agent.obs_size for agent in self.agents]
        self.obs_slices = make_slices(self.obs_sizes)
        self.action_slices = make_slices(agent.action_size for agent in self.agents)
        self.is_competitive = self.slots.has_opponents
        if self.num_envs > 1 and not self.slots.has_groups:
            self.startup_message = "Each agent is a separate environment: its critic sees only it."
        elif self.is_competitive and self.slots.ignores_teams:
            self.startup_message = "The teams compete, and each critic sees only its own team."

    def exchange(self, rl_input: dict[str, Any]) -> list[AgentInfo]:
        """Send a UnityRLInputProto, and return the next agent infos. Side channels are ignored."""
        output = self.player.exchange(UnityMessageProto, rl_input=rl_input)
        self.brains |= {b.brain_name: b for b in output.rl_initialization_output.brain_parameters}
        infos = [(e.key, info) for e in output.rl_output.agentInfos for info in e.value.value]
        for behavior, info in infos:
            name = strip_team(behavior)
            if (previous := self.behavior_by_id.setdefault(info.id, name)) != name:
                raise MaddpgError(
                    f"an agent changes its behavior between {previous} and {name} (SetModel); "
                    "give it one behavior name, or train with mlagents-learn"
                )
        return infos

    def make_agent_spec(self, name: str, behavior: str, info: Any) -> AgentSpec:
        """Return the spaces of a behavior, or raise an error if they cannot be trained."""
        if behavior not in self.brains:
            raise MaddpgError(f"the Unity player sent agents of {behavior}, but no action spec")
        shapes = [tuple(observation.shape) for observation in info.observations]
        if any(len(shape) > 2 for shape in shapes):
            raise MaddpgError(f"{behavior} has camera observations {shapes}; use vector sensors")
        continuous_size, branches = get_action_sizes(self.brains[behavior])
        if bool(continuous_size) == bool(branches):
            actions = f"{continuous_size} continuous and {len(branches)} discrete actions"
            raise MaddpgError(f"{behavior} has {actions}; it must have exactly one of these types")
        return AgentSpec(
            name,
            obs_size=sum(map(math.prod, shapes)) + sum(branches),
            action_size=continuous_size + sum(branches),
            discrete_branches=branches,
            start=(0,) * len(branches),
            masked=bool(branches),
            agent_type=strip_team(behavior),
        )

    def make_noop_input(self, infos: list[AgentInfo]) -> dict[str, Any]:
        """Answer each decision request with zeros, or with the first unmasked discrete actions."""
        actions = []
        for behavior, info in infos:
            agent = self.make_agent_spec(behavior, behavior, info)
            logits = -np.array(info.action_mask or np.zeros(agent.action_size), float)
            if not info.done:
                actions.append((behavior, agent, np.ravel(agent.unscale_action(logits)).tolist()))
        return make_rl_input(actions)

    def reset(self, seed: int) -> np.ndarray:
        shape = self.num_envs, len(self.agents)
        self.acting = np.zeros(shape, bool)  # The agent waits for an action.
        self.disabled = np.zeros(shape, bool)  # The agent waits for its group's episode to end.
        self.finished = np.zeros(shape, bool)  # The agent has ended an episode since `done`.
        self.pending_rewards = np.zeros(shape)  # Received before an episode's first action.
        self.episode_lengths = np.zeros(self.num_envs, int)
        # Many scenes ignore RESET and continue the old episode. The protocol does not report it.
        self.is_first_episode = np.ones(self.num_envs, bool)
        self.slots.occupied.clear()
        return self.collect_step({"command": RESET_COMMAND}).obs

    def step(self, actions: np.ndarray) -> Step:
        env_actions = [
            agent.unscale_action(actions[:, columns]).reshape(self.num_envs, -1).tolist()
            for agent, columns in zip(self.agents, self.action_slices, strict=True)
        ]
        requested_actions = [
            (behavior, self.agents[agent_index], env_actions[agent_index][env_index])
            for behavior, (env_index, agent_index) in self.decision_requests
        ]
        return self.end_episodes(self.collect_step(make_rl_input(requested_actions)))

    def collect_step(self, rl_input: dict[str, Any]) -> Step:
        """Send `rl_input`, and accumulate agent infos until some agents request decisions."""
        step = self.allocate_step(self.num_envs)
        requesting, ended = np.zeros((2, *self.acting.shape), bool)
        group_reward, initial_reward = np.zeros((2, *self.acting.shape))
        self.decision_requests: list[tuple[str, AgentSlot]] = []
        for _ in range(MAX_STEPS_WITHOUT_DECISION):
            infos = self.exchange(rl_input)
            for (behavior, info), slot in zip(infos, self.slots.assign_slots(infos), strict=True):
                is_running = self.acting[slot] and not ended[slot]
                if is_running:
                    step.reward[slot] = info.reward
                    group_reward[slot] = info.group_reward
                elif not info.done:  # The first info of a new episode.
                    initial_reward[slot] = info.reward + info.group_reward
                if not info.done:
                    requesting[slot] = True
                    self.decision_requests.append((behavior, slot))
                    self.write_observation(info, slot, step.obs)
                elif is_running:
                    ended[slot] = True
                    step.terminated[slot] = not info.max_step_reached
                    self.write_observation(info, slot, step.next_obs)
            if self.decision_requests:
                break
            rl_input = {}
        else:
            raise MaddpgError(f"no decision was requested in {MAX_STEPS_WITHOUT_DECISION} steps")
        if (self.acting & ~ended & ~requesting).any():
            raise MaddpgError(
                f"{self.decision_requests[0][0]} and another agent request decisions at different "
                "times; give all agents the same Decision Period and Decision Step, and rebuild"
            )
        step.active[:] = self.acting | self.disabled
        step.truncated[:] = ended & ~step.terminated
        if self.slots.has_groups:
            self.propagate_group_rewards(step, group_reward, requesting, ended)
        step.reward[:] += group_reward + self.pending_rewards * self.acting
        self.pending_rewards = initial_reward + self.pending_rewards * ~self.acting
        self.acting = requesting
        return step

    def write_observation(self, info: Any, slot: AgentSlot, joint_obs: np.ndarray) -> None:
        agent = self.agents[slot.agent_index]
        values = [value for obs in info.observations for value in obs.float_data.data]
        if agent.masked:  # Unity's action_mask is true for forbidden actions, and can be empty.
            values += [not masked for masked in info.action_mask] or [True] * agent.action_size
        if len(values) != agent.obs_size:
            raise MaddpgError(f"{agent.name} sent {len(values)} values, but has {agent}")
        joint_obs[slot.env_index, self.obs_slices[slot.agent_index]] = values

    def propagate_group_rewards(
        self, step: Step, group_reward: np.ndarray, requesting: np.ndarray, ended: np.ndarray
    ) -> None:
        """Copy a group's reward and end flags to its disabled agents, which Unity omits."""
        absent = self.disabled | (ended & ~requesting)
        for env in np.flatnonzero(absent.any(axis=1)):
            continuing = self.acting[env] & ~ended[env]
            # Prefer an agent that continues, then one that was truncated, restarted or just ended.
            priorities = ended[env], ended[env] & requesting[env], step.truncated[env], continuing
            source_agent = np.lexsort((abs(group_reward[env]), *priorities))[-1]
            for array in (group_reward, step.terminated, step.truncated):
                array[env, absent[env]] = array[env, source_agent]
            self.disabled[env] = absent[env] & ~requesting[env] & continuing.any()

    def end_episodes(self, step: Step) -> Step:
        """Complete next_obs, next_obs_valid, done and unscored from the agents' end flags."""
        ended = step.terminated | step.truncated
        np.copyto(step.next_obs, step.obs, where=np.repeat(~ended, self.obs_sizes, axis=1))
        step.next_obs_valid[:] = step.active.any(axis=1)  # An area can be empty between episodes.
        self.episode_lengths += step.next_obs_valid
        self.finished |= ended
        done = ended.any(axis=1) & (self.finished | ~step.active).all(axis=1)
        done |= self.episode_lengths >= MAX_EPISODE_STEPS
        self.finished[done] = False
        self.episode_lengths[done] = 0
        unscored = self.is_first_episode
        self.is_first_episode = unscored & ~done
        return step._replace(done=done & ~unscored, unscored=unscored)


def get_action_sizes(brain: Any) -> tuple[int, tuple[int, ...]]:
    """Return the continuous size and the discrete branch sizes of a BrainParametersProto."""
    spec = brain.action_spec
    if spec.num_continuous_actions or spec.discrete_branch_sizes:
        return spec.num_continuous_actions, tuple(spec.discrete_branch_sizes)
    if brain.vector_action_space_type_deprecated == CONTINUOUS_SPACE:
        return sum(brain.vector_action_size_deprecated), ()
    return 0, tuple(brain.vector_action_size_deprecated)


def make_rl_input(actions: list[tuple[str, AgentSpec, list[float]]]) -> dict[str, Any]:
    """`actions` holds (behavior, spec, action) in the order of the decision requests."""
    by_behavior: dict[str, list[Any]] = {}
    for behavior, agent, values in actions:
        field = "discrete_actions" if agent.discrete_branches else "continuous_actions"
        action = {field: values, "vector_actions_deprecated": values}
        by_behavior.setdefault(behavior, []).append(action)
    return {"agent_actions": [{"key": k, "value": {"value": v}} for k, v in by_behavior.items()]}


def encode_engine_configuration(real_time: bool) -> bytes:
    """Return EngineConfigurationChannel messages. A capture rate decouples game and wall time."""
    messages = [struct.pack("<if", TIME_SCALE, 1 if real_time else 20)]
    if not real_time:
        messages.append(struct.pack("<ii", TARGET_FRAME_RATE, -1))
        messages.append(struct.pack("<ii", CAPTURE_FRAME_RATE, 60))
    return b"".join(ENGINE_CHANNEL_ID + struct.pack("<i", len(data)) + data for data in messages)
