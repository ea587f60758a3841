"""What the baseline episodes show about an environment's time limit, for choosing the discount."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from ..core.environment import AgentSpec, Step
from ..core.normalizer import CONSTANT_REWARD_RATIO
from ..defaults import EnvProperties

MAX_COMPARED_STEPS = 300  # Of each episode. This bounds the memory for large observations.
MAX_TIME_RESOLUTION = 0.25  # The fraction of these steps for which a step counter may be constant.
MIN_PAYOUT_RATIO = 3  # Of the last step's absolute reward to the mean absolute reward per step.


class EpisodeRecorder:
    """Records episode lengths, and finds the observation features that depend only on the time."""

    def __init__(self, agents: Sequence[AgentSpec]) -> None:
        self.obs_sizes = [agent.obs_size for agent in agents]
        self.lengths: list[int] = []
        self.truncated_lengths: set[int] = set()
        self.rewards: list[float] = []  # For each step, the sum of the agents' absolute rewards.
        self.final_rewards: list[float] = []  # The same for the last step of each episode.
        self.first_obs: list[np.ndarray] = []  # For each time step, the first observation there.
        self.compared_steps = 0  # The time steps that two or more episodes reached.
        self.is_time_feature = np.ones(sum(self.obs_sizes), bool)
        self.start_rollout()

    def start_rollout(self) -> None:
        """Call this whenever the environments are reset."""
        self.elapsed_steps: Counter[int] = Counter()

    def record(self, obs: np.ndarray, step: Step) -> None:
        """Record one step of every environment, taken from obs (E, O)."""
        for env_index, is_done in enumerate(step.done.tolist()):
            active = step.active[env_index]
            is_unscored = step.unscored is not None and step.unscored[env_index]
            if is_unscored or not any(active):
                continue
            time_step = self.elapsed_steps[env_index]
            if time_step < MAX_COMPARED_STEPS:
                self.compare_observation(time_step, obs[env_index], active)
            self.elapsed_steps[env_index] += 1
            self.rewards.append(sum(map(abs, step.reward[env_index].tolist())))
            if is_done:
                self.final_rewards.append(self.rewards[-1])
                self.lengths.append(self.elapsed_steps.pop(env_index))
                if (step.truncated[env_index] & ~step.terminated[env_index]).any():
                    self.truncated_lengths.add(self.lengths[-1])

    def compare_observation(self, time_step: int, obs: np.ndarray, active: np.ndarray) -> None:
        """Rule out the features whose value at `time_step` differs from an earlier episode's."""
        if time_step == len(self.first_obs):
            self.first_obs.append(obs)
            return
        self.compared_steps = max(self.compared_steps, time_step + 1)
        is_observed = active.repeat(self.obs_sizes)
        self.is_time_feature &= (obs == self.first_obs[time_step]) | ~is_observed

    def observes_time(self) -> bool:
        """Return whether the time features change regularly and never repeat an earlier value."""
        values = [
            obs[self.is_time_feature].tobytes() for obs in self.first_obs[: self.compared_steps]
        ]
        run_lengths = [len(list(run)) for _, run in groupby(values)]
        if len(run_lengths) < 2 or len(run_lengths) > len(set(values)):
            return False
        return max(run_lengths) <= math.ceil(MAX_TIME_RESOLUTION * len(values))

    def describe(self, properties: EnvProperties) -> EnvProperties:
        """Return `properties` with the findings added."""
        longest = max(self.lengths)
        truncates = longest in self.truncated_lengths
        has_time_limit = truncates or min(self.lengths) == longest
        final_reward = np.mean(self.final_rewards, where=np.equal(self.lengths, longest))
        mean_reward = np.mean(self.rewards)
        return properties._replace(
            episode_length=float(np.mean(self.lengths)),
            time_limit=longest if has_time_limit else math.inf,
            truncates=truncates,
            observes_time=self.observes_time(),
            has_final_payout=bool(final_reward >= MIN_PAYOUT_RATIO * mean_reward),
            has_constant_reward=bool(mean_reward > CONSTANT_REWARD_RATIO * np.std(self.rewards)),
        )
