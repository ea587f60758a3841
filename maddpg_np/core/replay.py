"""The replay buffer: a ring buffer of joint transitions with n-step returns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from ..config import Config
from .environment import AgentSpec, Step
from .jit import compiled
from .state import StateDict, load_array

NO_INDEX = -1


class Transitions(NamedTuple):
    """S joint transitions. Each holds the values of all N agents from the same time step."""

    obs: np.ndarray  # (S, O)
    action: np.ndarray  # (S, A)
    reward: np.ndarray  # (S, N) The discounted sum of k rewards, where k <= n_step.
    discount: np.ndarray  # (S, N) gamma^k, or 0 after termination.
    active: np.ndarray  # (S, N) 1 if the agent acted, and else 0.
    next_obs: np.ndarray  # (S, O) The observation after the last of the k rewards.


class ReplayBuffer:
    """One transition's `next_obs` is usually another one's `obs`, so observations are stored once,
    in a ring buffer of their own, and transitions refer to them by insertion number.
    """

    def __init__(self, agents: Sequence[AgentSpec], config: Config) -> None:
        self.gamma = config.gamma
        self.bootstrap_timeouts = config.bootstrap_timeouts
        capacity = config.capacity
        obs_size, action_size, agent_count, *_ = get_field_sizes(agents)
        # A transition adds at most 2 observations. Pages that are never written use no memory.
        self.observations = np.zeros((2 * (capacity + config.courts), obs_size), np.float32)
        self.storage = Transitions(
            obs=np.zeros(capacity, np.int64),  # Insertion numbers of observations.
            action=np.zeros((capacity, action_size), np.float32),
            reward=np.zeros((capacity, agent_count), np.float32),
            discount=np.zeros((capacity, agent_count), np.float32),
            active=np.zeros((capacity, agent_count), np.float32),
            next_obs=np.zeros(capacity, np.int64),
        )
        self.insert_count = 0
        self.observation_count = 0
        # Each environment's newest transitions, newest first, which have fewer than n_step rewards.
        self.pending_indices = np.full((config.courts, config.n_step), NO_INDEX)

    def __len__(self) -> int:
        return min(self.insert_count, len(self.storage.obs))

    def add(self, obs: np.ndarray, action: np.ndarray, step: Step) -> None:
        """Store one step of every environment, from obs (E, O) with action (E, A)."""
        self.insert_count, self.observation_count = store_step(
            *self.storage, self.observations, self.pending_indices,
            self.insert_count, self.observation_count, self.gamma, self.bootstrap_timeouts,
            obs, action, step.reward, step.next_obs,
            step.terminated, step.truncated, step.active, step.next_obs_valid,
        )  # fmt: skip

    def sample(self, count: int, rng: Generator) -> Transitions:
        """Sample `count` transitions uniformly, with replacement."""
        return self.get_transitions((rng.random(count) * len(self)).astype(int))

    def get_transitions(self, indices: np.ndarray) -> Transitions:
        obs, *others, next_obs = [field.take(indices, axis=0) for field in self.storage]
        obs = self.get_observations(obs)
        next_obs = self.get_observations(next_obs)
        return Transitions._make([obs, *others, next_obs])

    def get_observations(self, insertion_numbers: np.ndarray) -> np.ndarray:
        return self.observations.take(insertion_numbers % len(self.observations), axis=0)

    def flush_n_step(self, env_mask: np.ndarray | slice = slice(None)) -> None:
        """End the pending n-step returns of some environments, or by default of all."""
        self.pending_indices[env_mask] = NO_INDEX

    def trim_to_bytes(self, max_bytes: int) -> None:
        """Keep only the newest transitions that fit in about `max_bytes`."""
        stored_bytes = sum(np.asarray(array).nbytes for array in self.state_dict().values())
        if stored_bytes <= max_bytes:
            return
        count = max(len(self) * max_bytes // stored_bytes, 1)
        newest = np.arange(self.insert_count - count, self.insert_count) % len(self.storage.obs)
        for field in self.storage:
            field[:count] = field[newest]
        first_number = self.storage.obs[:count].min()
        self.storage.obs[:count] -= first_number
        self.storage.next_obs[:count] -= first_number
        observations = self.get_observations(np.arange(first_number, self.observation_count))
        self.observations[: len(observations)] = observations
        self.insert_count = count
        self.observation_count = len(observations)
        self.flush_n_step()

    def get_filled_arrays(self) -> StateDict:
        """Return views of the parts of the storage that hold data."""
        return {
            "observations": self.observations[: self.observation_count],
            "obs": self.storage.obs[: self.insert_count],
            "action": self.storage.action[: self.insert_count],
            "reward": self.storage.reward[: self.insert_count],
            "discount": self.storage.discount[: self.insert_count],
            "active": self.storage.active[: self.insert_count],
            "next_obs": self.storage.next_obs[: self.insert_count],
            "open_rows": self.pending_indices,
        }

    def state_dict(self) -> StateDict:
        counts = {"added": self.insert_count, "observation_count": self.observation_count}
        return counts | self.get_filled_arrays()

    def load_state_dict(self, state: StateDict) -> None:
        self.insert_count = int(state["added"])
        self.observation_count = int(state["observation_count"])
        for key, array in self.get_filled_arrays().items():
            load_array(array, state, key)
        # `store_step` writes to these indices without a bounds check.
        if self.pending_indices.min() < NO_INDEX or self.pending_indices.max() >= len(self):
            raise ValueError("open_rows holds an index outside the replay buffer")


def get_field_sizes(agents: Sequence[AgentSpec]) -> list[int]:
    """Return the column count of each field of Transitions."""
    obs_size = sum(agent.obs_size for agent in agents)
    action_size = sum(agent.action_size for agent in agents)
    return [obs_size, action_size, len(agents), len(agents), len(agents), obs_size]


@compiled
def store_step(
    obs_numbers: np.ndarray, actions: np.ndarray, returns: np.ndarray, discounts: np.ndarray,
    active_flags: np.ndarray, next_obs_numbers: np.ndarray,
    observations: np.ndarray, pending_indices: np.ndarray,
    insert_count: int, observation_count: int, gamma: float, bootstrap_timeouts: bool,
    obs: np.ndarray, action: np.ndarray, reward: np.ndarray, next_obs: np.ndarray,
    terminated: np.ndarray, truncated: np.ndarray, active: np.ndarray, next_obs_valid: np.ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Insert a transition for each environment, and extend its pending ones by this step.

    Every stored transition is therefore valid at all times, with n_step rewards or fewer, and
    sampling can ignore episode boundaries. Returns the new insert and observation counts.
    """
    num_envs, agent_count = reward.shape
    n_step = pending_indices.shape[1]
    for env in range(num_envs):
        has_ended = not next_obs_valid[env]
        if next_obs_valid[env]:
            # Store obs, unless it equals the next_obs of this environment's previous transition.
            previous = pending_indices[env, 0]
            obs_number = next_obs_numbers[previous]
            is_new = previous == NO_INDEX
            slot = obs_number % len(observations)
            for j in range(obs.shape[1]):
                is_new |= observations[slot, j] != obs[env, j]
            if is_new:
                obs_number = observation_count
                observation_count += 1
                slot = obs_number % len(observations)
                for j in range(obs.shape[1]):
                    observations[slot, j] = obs[env, j]
            next_obs_number = observation_count
            observation_count += 1
            slot = next_obs_number % len(observations)
            for j in range(obs.shape[1]):
                observations[slot, j] = next_obs[env, j]

            # Insert a transition with no rewards yet.
            index = insert_count % len(actions)
            insert_count += 1
            obs_numbers[index] = obs_number
            for j in range(action.shape[1]):
                actions[index, j] = action[env, j]
            for agent in range(agent_count):
                returns[index, agent] = 0
                discounts[index, agent] = 1
                active_flags[index, agent] = active[env, agent]
                has_ended |= terminated[env, agent] or truncated[env, agent]
            for age in range(n_step - 1, 0, -1):
                pending_indices[env, age] = pending_indices[env, age - 1]
            pending_indices[env, 0] = index

            # Extend every pending transition, the new one included, by this step.
            for age in range(n_step):
                index = pending_indices[env, age]
                if index == NO_INDEX:
                    break
                next_obs_numbers[index] = next_obs_number
                for agent in range(agent_count):
                    is_timeout = truncated[env, agent] and not bootstrap_timeouts
                    is_terminal = terminated[env, agent] or is_timeout
                    returns[index, agent] += discounts[index, agent] * reward[env, agent]
                    discounts[index, agent] *= 0.0 if is_terminal else gamma
        if has_ended:
            for age in range(n_step):
                pending_indices[env, age] = NO_INDEX
    return insert_count, observation_count
