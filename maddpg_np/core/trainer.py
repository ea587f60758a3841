"""The training loop. Evaluation, logging and checkpoints are callbacks outside the core."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..config import Config
from .environment import AgentSpec, Step
from .maddpg import Maddpg
from .noise import ActionNoise
from .replay import ReplayBuffer
from .state import StateDict, collect_state, load_array, load_components

DEFAULT_GRADIENT_STEPS = 2  # For each step of the vector environment.
WARMUP_CORRELATION_FACTOR = 7  # The noise's correlation time is this much longer in random steps.


class Trainer:
    def __init__(self, config: Config, agents: Sequence[AgentSpec], obs: np.ndarray) -> None:
        """`config` must be resolved, and obs (E, O) comes from the environment's reset."""
        self.config = config
        self.num_envs = config.courts
        self.rng = np.random.default_rng(config.seed)
        self.maddpg = Maddpg(config, agents, self.rng)
        self.replay = ReplayBuffer(agents, config)
        self.noise = ActionNoise(agents, self.num_envs, self.rng)
        self.obs = obs
        self.steps = 0  # Summed over all environments.
        self.episodes = 0
        self.update_remainder = 1.0  # The fraction of a gradient step that carries over.

    def train(self, env_step: Callable[[np.ndarray], Step]) -> Iterator[Step]:
        """Act, store and update until the caller stops. Yields each step of the environments."""
        while True:
            decay_factor = self.get_decay_factor()
            noise = self.noise.get_scaled_noise(self.get_noise_std(decay_factor))
            actions = self.maddpg.act(self.obs, noise)
            step = env_step(actions)
            finished_episodes = int(np.count_nonzero(step.done))

            self.replay.add(self.obs, actions, step)
            self.maddpg.update_normalizer(self.obs, step)
            for _ in range(self.get_gradient_steps(finished_episodes)):
                sample = self.replay.sample(self.maddpg.sample_size, self.rng)
                self.maddpg.update(sample, decay_factor, self.rng)

            self.noise.update_state(self.get_noise_correlation(), self.rng)
            self.obs = step.obs
            self.steps += self.num_envs
            self.episodes += finished_episodes
            yield step

    def get_gradient_steps(self, finished_episodes: int) -> int:
        """Return the number of updates that follow the current step.

        Updates per episode are frequent while episodes end early, and rare once the policy lasts
        until the time limit. A good policy therefore drifts little.
        """
        config = self.config
        if self.steps + self.num_envs < config.warmup_steps or not len(self.replay):
            return 0
        if config.updates_per_episode:
            gradient_steps = config.updates_per_episode * finished_episodes
        elif config.update_every:
            gradient_steps = self.num_envs / config.update_every
        else:
            gradient_steps = DEFAULT_GRADIENT_STEPS
        count, self.update_remainder = divmod(self.update_remainder + gradient_steps, 1)
        return int(count)

    @property
    def progress(self) -> float:
        """The completed fraction of the step limit or of the episode limit, whichever is larger."""
        step_fraction = self.steps / self.config.step_limit
        episode_fraction = self.episodes / (self.config.episodes or math.inf)
        return max(step_fraction, episode_fraction)

    def get_decay_factor(self) -> float:
        """Return the linear schedule for the learning rates, the noise and the action penalty."""
        return max(1 - self.progress, 0) if self.config.lr_decay else 1

    def get_noise_std(self, decay_factor: float) -> float:
        if self.steps < self.config.random_steps:
            return 1  # A new actor outputs nearly 0, so this much noise gives random actions.
        return decay_factor**self.config.noise_decay * self.config.noise

    def get_noise_correlation(self) -> float:
        if self.steps < self.config.random_steps:
            return self.config.noise_memory ** (1 / WARMUP_CORRELATION_FACTOR)
        return self.config.noise_memory

    def get_components(self) -> dict[str, Any]:
        return {"maddpg": self.maddpg, "replay": self.replay, "noise": self.noise}

    def state_dict(self) -> StateDict:
        return {
            "obs": self.obs,
            "steps": self.steps,
            "episodes": self.episodes,
            "updates_due": self.update_remainder,
            "rng_state": json.dumps(self.rng.bit_generator.state),
            **collect_state(self.get_components()),
        }

    def load_state_dict(self, state: StateDict) -> None:
        load_array(self.obs, state, "obs")
        self.steps = int(state["steps"])
        self.episodes = int(state["episodes"])
        self.update_remainder = float(state["updates_due"])
        self.rng.bit_generator.state = json.loads(str(state["rng_state"]))
        load_components(self.get_components(), state)
