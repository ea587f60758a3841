"""The actor for discrete actions."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from . import layers
from .environment import AgentSpec
from .layers import Layer
from .networks import Actor, Critic

MASK_LOGIT_PENALTY = 1e9


def apply_action_mask(agent: AgentSpec, logits: np.ndarray, obs: np.ndarray) -> np.ndarray:
    """Return logits (B, A) in which the actions that the mask in obs forbids have probability 0."""
    if not agent.masked:
        return logits
    return logits - MASK_LOGIT_PENALTY * (1 - obs[:, agent.action_mask_slice])


def one_hot_argmax(agent: AgentSpec, logits: np.ndarray) -> np.ndarray:
    """Return actions (B, A) with a 1 at the largest logit of each branch."""
    action = np.zeros_like(logits)
    rows = np.arange(len(logits))
    for branch in agent.branch_slices:
        action[rows, branch.start + logits[:, branch].argmax(axis=1)] = 1
    return action


class DiscreteActor(Actor):
    """A categorical policy for each action branch. `u` holds the logits, and actions are one-hot.

    The actor loss is the expectation of Q over all actions. The paper passes a Gumbel-softmax
    sample through the critic instead, but the critic is trained only on one-hot actions, and its
    gradient between them can keep the actor at an action with a lower Q-value.
    """

    def act(self, obs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """Return the greedy action. With Gumbel noise, that is a sample from softmax(logits)."""
        logits = apply_action_mask(self.agent, self.compute_preactivation(obs), obs)
        return one_hot_argmax(self.agent, logits if noise is None else logits + noise)

    def sample_action(self, obs: np.ndarray, rng: Generator) -> np.ndarray:
        return self.act(obs, self.sample_gumbel_noise(len(obs), rng))

    def sample_gumbel_noise(self, row_count: int, rng: Generator) -> np.ndarray:
        return rng.gumbel(size=(row_count, self.agent.action_size)).astype(self.weights.dtype)

    def activation_forward(self, u: np.ndarray, obs: np.ndarray) -> np.ndarray:
        """Return the action probabilities (B, A): a softmax over each branch."""
        self.logits = apply_action_mask(self.agent, u, obs)
        branches = self.agent.branch_slices
        return np.hstack([layers.softmax_forward(self.logits[:, branch]) for branch in branches])

    def activation_backward(self, daction: np.ndarray) -> np.ndarray:
        pairs = [
            (daction[:, branch], self.action[:, branch]) for branch in self.agent.branch_slices
        ]
        return np.hstack([layers.softmax_backward(dy, y) for dy, y in pairs])

    def compute_action_gradient(self, critic: Critic, dq: np.ndarray, rng: Generator) -> np.ndarray:
        """Keep the expected Q (B, 1) in `self.q`, and return the probabilities' gradient (B, A).

        The derivative of the expected Q with respect to an action's probability is that action's
        Q-value. The probabilities sum to 1, so `self.q` can be subtracted as a baseline.
        """
        branches = self.agent.branch_slices
        sampled = self.action
        if len(branches) > 1:  # One branch is enumerated at a time, and the others are sampled.
            noise = self.sample_gumbel_noise(len(sampled), rng)
            sampled = one_hot_argmax(self.agent, self.logits + noise)
        q_values = np.empty_like(self.action)
        for branch in branches:
            for index in range(branch.start, branch.stop):
                action = sampled.copy()
                action[:, branch] = 0
                action[:, index] = 1
                q_values[:, index] = critic.forward_in_same_context(action)[:, 0]
        self.q = np.vecdot(self.action, q_values)[:, None] / len(branches)
        return dq * (q_values - self.q) / len(branches)


def make_actor(agent: AgentSpec, stack: Sequence[Layer], dtype: type) -> Actor:
    actor_class = DiscreteActor if agent.discrete_branches else Actor
    return actor_class(agent, stack, dtype)
