"""Losses, Q-values and action saturation of the live networks."""

import math

import numpy as np
from numpy.random import Generator

from ..core.batch import gather, select_columns
from ..core.maddpg import Maddpg
from ..core.trainer import Trainer

SATURATION_THRESHOLD = 0.99  # Beyond this action, the derivative of tanh is below 0.02.


def compute_diagnostics(trainer: Trainer, initial_obs: np.ndarray) -> dict[str, float]:
    """Return means over the learners, using a separate RNG so that training is not affected."""
    maddpg = trainer.maddpg
    rng = np.random.default_rng(trainer.steps)
    names = ["critic_loss", "actor_loss", "saturated"]
    diagnostics = dict.fromkeys(names, math.nan)
    if maddpg.updates:
        rows = []
        batches = maddpg.build_batches(trainer.replay.sample(maddpg.sample_size, rng), rng)
        for learner, batch in zip(maddpg.learners, batches, strict=True):
            td_targets = learner.compute_td_targets(batch)
            losses = learner.compute_losses(batch, td_targets, trainer.get_decay_factor(), rng)
            saturated = np.mean(abs(learner.actor.action) > SATURATION_THRESHOLD)
            rows.append([losses.critic, losses.actor, float(saturated)])
        diagnostics = dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))
    return diagnostics | {"mean_q": compute_mean_q(maddpg, initial_obs, rng)}


def compute_mean_q(maddpg: Maddpg, obs: np.ndarray, rng: Generator) -> float:
    """Return the agents' mean Q for joint observations (S, O), in units of the rewards."""
    actions = maddpg.act(obs)
    joint = np.hstack([maddpg.normalizer.normalize(obs), actions])
    total = 0.0
    for learner in maddpg.learners:
        columns, context_columns = learner.batch_builder.sample_agents(
            maddpg.config.batch_size, rng
        )
        context = gather(joint, context_columns, columns.one_hot)
        q = learner.critic.forward(context, select_columns(actions, columns.action))
        total += len(learner.group) * learner.value_normalizer.denormalize(float(q.mean()))
    return total / len(maddpg.agents)
