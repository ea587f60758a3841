"""The evaluations of a run, in an environment that is separate from the training environments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..config import Config
from ..core.trainer import Trainer
from ..envs.base import Episode, VectorEnv
from ..envs.seeding import preserve_global_rng_state
from ..storage.export import export_policy
from ..storage.files import Arrays
from .diagnostics import compute_diagnostics
from .metrics import RETURN_PREFIX, summarize_episodes
from .policy import Policy
from .rollout import evaluate_policy

DIAGNOSTICS = ["critic_loss", "actor_loss", "mean_q", "earned", "saturated"]
PERIODIC_STREAM, FINAL_STREAM, CONFIRMATION_STREAM = 1, 2, 3  # Each has its own fixed seed.
MIN_STEP_BUDGET = 1000  # In a short run, the minimum is the following fraction of its length.
MIN_BUDGET_FRACTION = {PERIODIC_STREAM: 0.05, FINAL_STREAM: 0.2, CONFIRMATION_STREAM: 0.2}


@dataclass
class Evaluator:
    config: Config
    env: VectorEnv
    baselines: dict[str, Any] | None = None

    def evaluate_trainer(self, trainer: Trainer) -> tuple[Arrays, dict[str, Any]]:
        """Return the current policy, and its scores and diagnostics. The seed is always the same.

        Discrete actors first sample their actions, as in training. Each learner in turn then
        switches to greedy actions, unless that lowers the returns of its own agents.
        """
        config = self.config
        maddpg = trainer.maddpg
        initial_obs: list[np.ndarray] = []
        discounted_returns = []

        def record_episode(episode: Episode) -> None:
            if len(initial_obs) < config.batch_size:
                initial_obs.append(episode.initial_obs)
                discounts = config.gamma ** np.arange(len(episode.rewards))
                discounted_returns.append(discounts @ episode.rewards)

        groups = [learner.group for learner in maddpg.learners]
        discrete_groups = [group for group in groups if maddpg.agents[group[0]].discrete_branches]
        policy = export_policy(maddpg)
        policy |= {f"a{index}_draws": True for group in discrete_groups for index in group}
        arguments = config.eval_episodes, config.eval_every, PERIODIC_STREAM
        result = self.evaluate(policy, *arguments, record_episode)
        for group in discrete_groups:
            sampling_keys = {f"a{index}_draws" for index in group}
            greedy_policy = {key: policy[key] for key in policy if key not in sampling_keys}
            greedy_result = self.evaluate(greedy_policy, *arguments)
            columns = [RETURN_PREFIX + maddpg.agents[index].name for index in group]
            if sum(greedy_result[name] - result[name] for name in columns) >= 0:
                policy = greedy_policy
                result = greedy_result
        result["earned"] = float(np.mean(discounted_returns))
        return policy, result | compute_diagnostics(trainer, np.array(initial_obs))

    def confirm(self, policy: Arrays) -> dict[str, Any]:
        """Evaluate `policy` on more episodes than a periodic evaluation, and on different ones."""
        training_steps = 3 * self.config.eval_every
        return self.evaluate(
            policy, self.config.final_episodes, training_steps, CONFIRMATION_STREAM
        )

    def evaluate_saved_policy(self, policy: Arrays, steps_trained: int) -> dict[str, Any]:
        """Evaluate `policy` on held-out episodes, which had no part in selecting it.

        An environment that ignores its seed may load scenarios in order, so that a few consecutive
        episodes are a biased sample. Its step budget is therefore the whole length of the run.
        """
        fraction = 1 / 3 if self.env.is_reproducible else 1 / self.env.eval_step_ratio
        training_steps = fraction * steps_trained
        return self.evaluate(policy, self.config.final_episodes, training_steps, FINAL_STREAM)

    def evaluate(
        self,
        policy: Arrays,
        max_episodes: int,
        training_steps: float,
        seed_stream: int,
        on_episode: Callable[[Episode], None] | None = None,
    ) -> dict[str, Any]:
        """Evaluate `policy` within a step budget that is proportional to `training_steps`."""
        seed = int(np.random.SeedSequence([self.config.seed, seed_stream]).generate_state(1)[0])
        min_budget = min(MIN_STEP_BUDGET, MIN_BUDGET_FRACTION[seed_stream] * self.config.step_limit)
        step_budget = max(self.env.eval_step_ratio * training_steps, min_budget)
        with preserve_global_rng_state():  # Evaluation must not affect training.
            table = evaluate_policy(
                Policy(policy, seed), self.env, max_episodes, seed, step_budget, on_episode
            )
        return summarize_episodes(table, self.baselines)
