"""The random and no-op baselines, and the warning that compares a trained policy with them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.discrete import apply_action_mask, one_hot_argmax
from ..core.environment import AgentSpec, make_slices
from ..defaults import EnvProperties
from ..envs.base import VectorEnv
from .horizon import EpisodeRecorder
from .metrics import summarize_episodes
from .rollout import ActionFunction, collect_episodes, generate_episodes

BASELINE_LABELS = {"random": "the random policy", "idle": "the no-op policy"}
BASELINE_METRICS = "score", "score_se", "length", "length_se"
MIN_BASELINE_EPISODES, MAX_BASELINE_EPISODES = 2, 200
BASELINE_STEP_BUDGET = 2000  # For each baseline, and at most this fraction of the run's length:
BASELINE_BUDGET_FRACTION = 0.1
MIN_RELIABLE_EPISODES = 5
LATE_GAIN_FRACTION = 0.1  # A score that gains this much in the last third of a run is rising.


def make_baseline_policy(
    agents: Sequence[AgentSpec], rng: np.random.Generator | None
) -> ActionFunction:
    """Return the uniform random policy or, if `rng` is None, the no-op policy.

    The no-op action is the one nearest to 0 in the environment's units, or the first allowed one.
    """
    low, high = np.hstack([agent.bounds for agent in agents])
    noop_action = np.clip(-(low + high) / np.where(high > low, high - low, 1), -1, 1)
    obs_slices = make_slices(agent.obs_size for agent in agents)
    action_slices = make_slices(agent.action_size for agent in agents)

    def act(obs: np.ndarray) -> np.ndarray:
        actions = np.empty((len(obs), len(noop_action)), np.float32)
        actions[:] = rng.uniform(-1, 1, actions.shape) if rng else noop_action
        for agent, obs_slice, action_slice in zip(agents, obs_slices, action_slices, strict=True):
            if agent.discrete_branches:
                logits = apply_action_mask(agent, actions[:, action_slice], obs[:, obs_slice])
                actions[:, action_slice] = one_hot_argmax(agent, logits)
        return actions

    return act


def measure_baselines(
    env: VectorEnv, properties: EnvProperties, training_steps: float = math.inf
) -> tuple[dict[str, Any], EnvProperties]:
    """Return the baselines' summary entries, and `properties` with what their episodes show.

    The seeds are fixed, so that the automatic settings do not depend on the run's seed.
    """
    step_budget = min(BASELINE_STEP_BUDGET, BASELINE_BUDGET_FRACTION * training_steps)
    recorder = EpisodeRecorder(env.agents)
    baselines: dict[str, Any] = {}
    for name, seed, rng in [("random", 0, np.random.default_rng(0)), ("idle", 1, None)]:
        recorder.start_rollout()
        act = make_baseline_policy(env.agents, rng)
        episodes = generate_episodes(act, env, seed, recorder.record)
        table = collect_episodes(
            episodes, env, MAX_BASELINE_EPISODES, step_budget, MIN_BASELINE_EPISODES
        )
        result = summarize_episodes(table)
        baselines |= {f"{name}_{metric}": result[metric] for metric in BASELINE_METRICS}
    return baselines, recorder.describe(properties)


def beats_baseline(summary: dict[str, Any], name: str) -> bool:
    """Return whether the saved policy is known to be two standard errors above a baseline."""
    errors = [summary["policy_score_se"], summary[f"{name}_score_se"]]
    difference = summary["policy_score"] - summary[f"{name}_score"]
    return None not in errors and difference > 2 * math.hypot(*errors)


def is_still_improving(summary: dict[str, Any], eval_scores: np.ndarray) -> bool:
    """Return whether the best evaluation came last, after a significant gain in the last third."""
    if len(eval_scores) < 3 or eval_scores[-2:].max() <= eval_scores[:-2].max():
        return False
    score = summary["policy_score"]
    total_gain = score - max(summary["random_score"], summary["idle_score"])
    late_count = len(eval_scores) // 3
    late_gain = min(eval_scores[-late_count:].max(), score) - eval_scores[:-late_count].max()
    return late_gain > max(LATE_GAIN_FRACTION * total_gain, 2 * summary["policy_score_se"])


def get_training_warning(summary: dict[str, Any], eval_scores: np.ndarray) -> str:
    """Return a line that names a problem with the saved policy and its remedy, or ""."""
    episodes = summary["policy_episodes"]
    if summary.get("policy_success_rate") == 0:
        return (
            f"The success rate is 0 over {episodes} episodes. Try more --steps, and check that "
            "the reward does not favor ending an episode early."
        )
    if summary["competitive"]:  # The mean return of opponents does not measure their skill.
        return ""
    unbeaten = [text for name, text in BASELINE_LABELS.items() if not beats_baseline(summary, name)]
    if unbeaten and episodes < MIN_RELIABLE_EPISODES:
        return (
            f"The final evaluation has too few episodes ({episodes}) to show that the policy is "
            f"better than {' or '.join(unbeaten)}. Run `evaluate` for more."
        )
    if unbeaten:
        return (
            f"The policy is not significantly better than {' or '.join(unbeaten)}. Try more "
            "--steps, a higher --gamma if the reward is delayed, or more --noise."
        )
    if summary["ending"] != "target" and is_still_improving(summary, eval_scores):
        return "The score was still rising at the end. Try more --steps."
    return ""
