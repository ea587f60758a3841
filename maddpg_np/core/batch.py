"""Per-agent batches from joint transitions, and the inputs of the three critics.

With parameter sharing, one learner serves a group of G agents. Each of S joint transitions gives
one row for each of these agents, so a batch has B = S * G rows.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from .environment import AgentSpec, make_slices
from .jit import compiled
from .replay import Transitions

Columns = list[int]

NO_ONE_HOT = np.empty((0, 0), np.float32)


def get_critic_inputs(
    variant: str, own_obs: Columns, other_obs: Columns, other_actions: Columns
) -> tuple[Columns, int]:
    """Return the context, which enters layer 1, and the layer that the own action enters."""
    return {
        "ddpg":     (own_obs,                             2),  # Independent learners.
        "maddpg":   (own_obs + other_obs + other_actions, 1),  # Every input enters layer 1.
        "improved": (own_obs + other_obs + other_actions, 2),  # Other agents count as state.
    }[variant]  # fmt: skip


class Batch(NamedTuple):
    """A learner's minibatch. Each row is one transition of one agent."""

    obs: np.ndarray  # (B, O) Normalized.
    action: np.ndarray  # (B, A)
    context: np.ndarray  # (B, K) Every input of the critic except the agent's own action.
    reward: np.ndarray  # (B, 1) The n-step return.
    discount: np.ndarray  # (B, 1) gamma^n, or 0 after termination.
    weight: np.ndarray  # (B, 1) The row's weight in a loss: 1 / B, or 0 for an inactive agent.
    next_context: np.ndarray  # (B, K)
    next_action: np.ndarray  # (B, A) From the target actor.

    def compute_mean(self, values: np.ndarray) -> float:
        """Return the weighted mean over the rows of values (B, any), summed over its columns."""
        return float(np.sum(self.weight * values))


class AgentColumns(NamedTuple):
    """For each of G agents, the indices of its columns in the joint arrays."""

    agent: np.ndarray  # (G, 1) In arrays with one column per agent, such as the rewards.
    obs: np.ndarray  # (G, O)
    action: np.ndarray  # (G, A)
    one_hot: np.ndarray  # (G, G) The agent ID that is appended to its inputs, or (G, 0) for none.


class AgentBatchBuilder:
    """Selects the inputs of one group of agents from joint observations and actions."""

    def __init__(self, variant: str, agents: Sequence[AgentSpec], group: Sequence[int]) -> None:
        obs_sizes = [agent.obs_size for agent in agents]
        action_sizes = [agent.action_size for agent in agents]
        obs_columns = make_columns(obs_sizes)
        action_columns = make_columns(action_sizes)
        first = group[0]
        one_hot_size = 0 if len(group) == 1 or agents[first].is_symmetric else len(group)
        self.group_columns = AgentColumns(
            agent=np.array([[i] for i in group], np.uint32),
            obs=np.array([obs_columns[i] for i in group], np.uint32),
            action=np.array([action_columns[i] for i in group], np.uint32),
            one_hot=np.eye(len(group), one_hot_size, dtype=np.float32),
        )
        # Contexts are selected from the joint input: all observations, followed by all actions.
        self.action_offset = sum(obs_sizes)
        self.joint_size = sum(obs_sizes + action_sizes)
        others = [*range(first + 1, len(agents)), *range(first)]
        other_obs = [column for i in others for column in obs_columns[i]]
        other_actions = [
            self.action_offset + column for i in others for column in action_columns[i]
        ]
        own_obs = obs_columns[first]
        context, self.action_layer = get_critic_inputs(variant, own_obs, other_obs, other_actions)
        self.first_context_columns = np.array(context)
        self.obs_size = len(own_obs) + one_hot_size
        self.context_size = len(context) + one_hot_size

    def get_context_columns(self, member_index: int) -> np.ndarray:
        """Return a member's context: the first member's, with the group rotated to put it first."""
        columns = self.group_columns
        member_columns = np.hstack([columns.obs, self.action_offset + columns.action])
        rotated = np.arange(self.joint_size, dtype=np.uint32)
        rotated[member_columns] = np.roll(member_columns, -member_index, axis=0)
        return rotated[self.first_context_columns]

    @cached_property
    def group_context_columns(self) -> np.ndarray:
        return np.array([self.get_context_columns(i) for i in range(len(self.group_columns.agent))])

    def select_obs(self, joint_obs: np.ndarray) -> np.ndarray:
        return select_columns(joint_obs, self.group_columns.obs, self.group_columns.one_hot)

    def select_action(self, joint_action: np.ndarray) -> np.ndarray:
        return select_columns(joint_action, self.group_columns.action)

    def write_action(self, action: np.ndarray, joint_action: np.ndarray) -> None:
        """Write the group's actions (S * G, A) into their columns of `joint_action`."""
        scatter(action, self.group_columns.action, joint_action)

    def sample_agents(self, max_count: int, rng: Generator) -> tuple[AgentColumns, np.ndarray]:
        """Return the columns and context columns of the group, or of `max_count` of its members."""
        group_size = len(self.group_columns.agent)
        if group_size <= max_count:
            return self.group_columns, self.group_context_columns
        members = rng.choice(group_size, max_count, replace=False)
        columns = AgentColumns(*(table[members] for table in self.group_columns))
        return columns, np.array([self.get_context_columns(member) for member in members])

    def build_batch(
        self, sample: Transitions, next_action: np.ndarray, max_agents: int, rng: Generator
    ) -> Batch:
        columns, context_columns = self.sample_agents(max_agents, rng)
        joint = np.concatenate([sample.obs, sample.action], axis=1)
        next_joint = np.concatenate([sample.next_obs, next_action], axis=1)
        active = select_columns(sample.active, columns.agent)
        return Batch(
            obs=select_columns(sample.obs, columns.obs, columns.one_hot),
            action=select_columns(sample.action, columns.action),
            context=gather(joint, context_columns, columns.one_hot),
            reward=select_columns(sample.reward, columns.agent),
            discount=select_columns(sample.discount, columns.agent),
            weight=active / len(active),
            next_context=gather(next_joint, context_columns, columns.one_hot),
            next_action=select_columns(next_action, columns.action),
        )


def make_columns(sizes: Sequence[int]) -> list[Columns]:
    return [list(range(indices.start, indices.stop)) for indices in make_slices(sizes)]


def select_columns(
    joint: np.ndarray, columns: np.ndarray, one_hot: np.ndarray = NO_ONE_HOT
) -> np.ndarray:
    """Like `gather`, for the agents' own columns. If these are all of `joint`, return a view."""
    if columns.size == joint.shape[1] and not one_hot.size:
        return joint.reshape(-1, columns.shape[1])
    return gather(joint, columns, one_hot)


@compiled
def gather(joint: np.ndarray, columns: np.ndarray, one_hot: np.ndarray) -> np.ndarray:
    """Return S * G rows: the columns (G, K) of each row of joint (S, W), then any one-hot ID."""
    agent_count, size = columns.shape
    one_hot_size = one_hot.shape[1]
    rows = np.empty((len(joint) * agent_count, size + one_hot_size), joint.dtype)
    for i in range(len(joint)):
        for agent in range(agent_count):
            for k in range(size):
                rows[i * agent_count + agent, k] = joint[i, columns[agent, k]]
            for k in range(one_hot_size):
                rows[i * agent_count + agent, size + k] = one_hot[agent, k]
    return rows


@compiled
def scatter(rows: np.ndarray, columns: np.ndarray, joint: np.ndarray) -> None:
    """The inverse of `gather`: write rows (S * G, K) into the columns (G, K) of joint (S, W)."""
    agent_count, size = columns.shape
    for i in range(len(joint)):
        for agent in range(agent_count):
            for k in range(size):
                joint[i, columns[agent, k]] = rows[i * agent_count + agent, k]
