"""One actor and one critic, and the gradient step that trains them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from ..config import Config
from .adam import Adam
from .batch import AgentBatchBuilder, Batch
from .discrete import make_actor
from .environment import AgentSpec
from .networks import Actor, Critic, make_dense_layers, soft_update
from .normalizer import EMA_RATE, ValueNormalizer
from .state import StateDict, collect_state, load_components


class Losses(NamedTuple):
    critic: float
    actor: float


class Learner:
    """The networks and optimizers of one agent, or of a group of agents that share parameters."""

    def __init__(
        self,
        config: Config,
        agents: Sequence[AgentSpec],
        group: list[int],
        rng: Generator,
        dtype: type,
    ) -> None:
        self.config = config
        self.group = group
        self.batch_builder = builder = AgentBatchBuilder(config.variant, agents, group)
        agent = agents[group[0]]

        def create_actor() -> Actor:
            sizes = builder.obs_size, *(config.actor_hidden or config.hidden), agent.action_size
            return make_actor(agent, make_dense_layers(sizes, rng), dtype)

        def create_critic() -> Critic:
            stack = make_dense_layers((builder.context_size, *config.hidden, 1), rng)
            action_input = agent.action_size, builder.action_layer, config.action_scale
            return Critic(stack, *action_input, config.layer_norm, rng, dtype)

        self.actor = create_actor()
        self.target_actor = create_actor()
        self.target_actor.load_state_dict(self.actor.state_dict())
        self.actor_optimizer = Adam(self.actor.weights, self.actor.grads, config.weight_decay)

        self.critic = create_critic()
        self.target_critic = create_critic()
        self.target_critic.load_state_dict(self.critic.state_dict())
        self.critic_optimizer = Adam(self.critic.weights, self.critic.grads, config.weight_decay)

        self.value_normalizer = ValueNormalizer()
        self.output_layers = [self.critic.output_layer, self.target_critic.output_layer]
        self.action_gradient_norm = 0.0  # A moving average of |dQ/da|.

    def update(self, batch: Batch, decay_factor: float, rng: Generator) -> None:
        """Take one gradient step. `decay_factor` scales the learning rates."""
        if not self.value_normalizer.batch_count:
            is_active = batch.weight > 0
            self.value_normalizer.initialize_mean(
                batch.reward[is_active], batch.discount[is_active]
            )
        td_targets = self.compute_td_targets(batch)
        self.value_normalizer.update(td_targets, batch.weight, self.output_layers)
        self.compute_critic_gradients(batch, td_targets)
        daction = self.compute_actor_gradients(batch, decay_factor, rng)
        self.apply_gradients(decay_factor)
        self.update_target_networks()
        self.update_action_gradient_norm(daction)

    def compute_td_targets(self, batch: Batch) -> np.ndarray:
        """Return y = r + discount * Q'(c', a'), shape (B, 1), in units of the rewards."""
        next_q = self.target_critic.forward(batch.next_context, batch.next_action)
        return batch.reward + batch.discount * self.value_normalizer.denormalize(next_q)

    def compute_critic_gradients(self, batch: Batch, td_targets: np.ndarray) -> None:
        """Backpropagate the critic loss, mean((Q(c, a) - y)^2), with y held constant."""
        q = self.critic.forward(batch.context, batch.action)
        self.td_error = q - self.value_normalizer.normalize(td_targets)
        self.critic.backward(2 * self.td_error * batch.weight)

    def compute_actor_gradients(
        self, batch: Batch, decay_factor: float, rng: Generator
    ) -> np.ndarray:
        """Backpropagate the actor loss, mean(penalty * |u|^2 - Q(c, mu(o))), and return daction.

        The other agents' actions come from the replay buffer, so the context c is the one that
        `compute_critic_gradients` has just passed through the critic's trunk.
        """
        self.actor.forward(batch.obs)
        daction = self.actor.compute_action_gradient(self.critic, -batch.weight, rng)
        du = 2 * self.get_penalty(decay_factor) * batch.weight * self.actor.u
        self.actor.backward(daction, du)
        return daction

    def get_penalty(self, decay_factor: float) -> float:
        """Return the coefficient of |u|^2. It is relative to |dQ/da|, so it suits any rewards."""
        penalty = decay_factor**self.config.penalty_decay * self.config.action_penalty
        return penalty * self.action_gradient_norm / self.actor.agent.action_size

    def apply_gradients(self, decay_factor: float) -> None:
        self.critic_optimizer.step(decay_factor * self.config.critic_lr)
        self.actor_optimizer.step(decay_factor * self.config.actor_lr)

    def update_target_networks(self) -> None:
        soft_update(self.target_critic.weights, self.critic.weights, self.config.tau)
        soft_update(self.target_actor.weights, self.actor.weights, self.config.tau)

    def update_action_gradient_norm(self, daction: np.ndarray) -> None:
        """Each row of `daction` is -dQ/da / B, so the sum of their norms is the batch's mean."""
        norm = float(np.sqrt(np.vecdot(daction, daction)).sum())
        self.action_gradient_norm += EMA_RATE * (norm - self.action_gradient_norm)

    def compute_losses(
        self, batch: Batch, td_targets: np.ndarray, decay_factor: float, rng: Generator
    ) -> Losses:
        """Compute both gradients and return the losses, for logging and for `gradcheck`.

        Training needs only the gradients. This method leaves `state_dict()` unchanged.
        """
        self.compute_critic_gradients(batch, td_targets)
        critic_loss = batch.compute_mean(self.td_error**2)
        self.compute_actor_gradients(batch, decay_factor, rng)
        penalty_loss = self.get_penalty(decay_factor) * batch.compute_mean(self.actor.u**2)
        return Losses(critic_loss, penalty_loss - batch.compute_mean(self.actor.q))

    def get_components(self) -> dict[str, Any]:
        return {
            "actor": self.actor,
            "target_actor": self.target_actor,
            "actor_adam": self.actor_optimizer,
            "critic": self.critic,
            "target_critic": self.target_critic,
            "critic_adam": self.critic_optimizer,
            "values": self.value_normalizer,
        }

    def state_dict(self) -> StateDict:
        return {"slope": self.action_gradient_norm} | collect_state(self.get_components())

    def load_state_dict(self, state: StateDict) -> None:
        self.action_gradient_norm = float(state["slope"])
        load_components(self.get_components(), state)
