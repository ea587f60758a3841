"""The actor, the critic and the soft update of their target networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from . import layers
from .environment import AgentSpec, make_slices
from .jit import compiled
from .layers import ActionInputLayer, Dense, Layer, LayerNorm, Parameter
from .state import StateDict, add_prefix, load_array


class Network(ABC):
    """All parameters are views of one flat array, so Adam and the soft update are one loop each."""

    @abstractmethod
    def parameters(self) -> dict[str, Parameter]:
        """Return the parameters by name. Their order is the layout of `weights` in checkpoints."""

    def flatten_parameters(self, dtype: type) -> None:
        """Move the parameters into `weights` and `grads`. Call this after creating the layers."""
        parameters = self.parameters().values()
        values = [parameter.value for parameter in parameters]
        self.weights: np.ndarray = np.concatenate(values, axis=None, dtype=dtype)
        self.grads = np.zeros_like(self.weights)
        slices = make_slices(value.size for value in values)
        for parameter, indices in zip(parameters, slices, strict=True):
            parameter.value = self.weights[indices].reshape(parameter.value.shape)
            parameter.grad = self.grads[indices].reshape(parameter.value.shape)

    def state_dict(self) -> StateDict:
        return {"weights": self.weights}

    def load_state_dict(self, state: StateDict) -> None:
        load_array(self.weights, state, "weights")


def collect_parameters(name: str, stack: Sequence[Layer]) -> dict[str, Parameter]:
    """Return the parameters of a list of layers, with keys of the form "NAME.INDEX.w"."""
    parameters: dict[str, Parameter] = {}
    for index, layer in enumerate(stack):
        parameters |= add_prefix(f"{name}.{index}.", layer.parameters())
    return parameters


def make_dense_layers(sizes: Sequence[int], rng: Generator) -> list[Dense]:
    """Create an MLP, initialized as in the DDPG paper so that its first outputs are near 0."""
    stack = []
    for index, (input_size, output_size) in enumerate(pairwise(sizes)):
        is_last = index == len(sizes) - 2
        bound = 3e-3 if is_last else input_size**-0.5
        w = rng.uniform(-bound, bound, (input_size, output_size))
        b = rng.uniform(-bound, bound, output_size)
        stack.append(Dense(w, b, relu=not is_last, is_first=index == 0))
    return stack


class Actor(Network):
    """The deterministic policy mu(o) = tanh(u), where the preactivation u is an MLP's output."""

    def __init__(self, agent: AgentSpec, stack: Sequence[Layer], dtype: type) -> None:
        self.agent = agent
        self.layers = list(stack)
        self.flatten_parameters(dtype)

    def parameters(self) -> dict[str, Parameter]:
        return collect_parameters("layers", self.layers)

    def compute_preactivation(self, obs: np.ndarray) -> np.ndarray:
        """Return u (B, A) for obs (B, O)."""
        return layers.forward(self.layers, obs)

    def act(self, obs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """Return actions (B, A) in [-1, 1] for obs (B, O), with any exploration noise added."""
        action = np.tanh(self.compute_preactivation(obs))
        if noise is None:
            return action
        return np.minimum(np.maximum(action + noise, -1), 1)  # np.clip takes twice as long.

    def sample_action(self, obs: np.ndarray, rng: Generator) -> np.ndarray:
        """Sample from the policy. A continuous policy is deterministic, so `rng` is unused."""
        return self.act(obs)

    def forward(self, obs: np.ndarray) -> None:
        """Compute `self.u` and the differentiable `self.action`, both (B, A), for the loss."""
        self.u = self.compute_preactivation(obs)
        self.action = self.activation_forward(self.u, obs)

    def compute_action_gradient(
        self, critic: "Critic", dq: np.ndarray, rng: Generator
    ) -> np.ndarray:
        """Evaluate `self.action` in the context of the last `critic.forward`, and backpropagate.

        Keeps Q (B, 1) in `self.q`, and returns daction (B, A) for dq (B, 1).
        """
        self.q = critic.forward_in_same_context(self.action)
        return critic.action_backward(dq)

    def backward(self, daction: np.ndarray, du: np.ndarray) -> None:
        """Compute the parameter gradients. `du` is the part that bypasses the output activation."""
        du = self.activation_backward(daction) + du
        layers.backward(self.layers, du, compute_parameter_gradients=True)

    def activation_forward(self, u: np.ndarray, obs: np.ndarray) -> np.ndarray:
        return np.tanh(u)

    def activation_backward(self, daction: np.ndarray) -> np.ndarray:
        return layers.tanh_backward(daction, self.action)


class Critic(Network):
    """Q(context, action) = head(relu(trunk(context) + action_scale * action @ w)).

    The context is every input except the agent's own action, which enters at layer `action_layer`
    (counted from 1). The trunk is the part of the MLP before that point, and the head is the rest.
    """

    def __init__(
        self,
        stack: list[Dense],
        action_size: int,
        action_layer: int,
        action_scale: float,
        layer_norm: bool,
        rng: Generator,
        dtype: type,
    ) -> None:
        last_trunk_layer = stack[action_layer - 1]
        last_trunk_layer.relu = False  # The action input layer applies this ReLU.
        input_size, output_size = last_trunk_layer.w.value.shape
        bound = input_size**-0.5  # The same bound as for the other weights of that layer.
        action_weights = rng.uniform(-bound, bound, (action_size, output_size))

        self.trunk: list[Layer] = list(stack[:action_layer])
        self.action_input = ActionInputLayer(action_weights, action_scale)
        self.head: list[Layer] = list(stack[action_layer:])
        self.output_layer = stack[-1]
        if layer_norm:
            self.head.insert(-1, LayerNorm())
        self.flatten_parameters(dtype)

    def parameters(self) -> dict[str, Parameter]:
        return {
            **collect_parameters("trunk", self.trunk),
            **collect_parameters("head", self.head),
            "action_input.w": self.action_input.w,
        }

    def forward(self, context: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Return q (B, 1) for context (B, K) and action (B, A)."""
        self.z = layers.forward(self.trunk, context)
        return self.forward_in_same_context(action)

    def forward_in_same_context(self, action: np.ndarray) -> np.ndarray:
        """Return q (B, 1) for another action, reusing the trunk output of the last `forward`."""
        return layers.forward(self.head, self.action_input.forward(self.z, action))

    def backward(self, dq: np.ndarray) -> None:
        """Compute the gradient of every parameter from dq (B, 1)."""
        dhidden = layers.backward(self.head, dq, compute_parameter_gradients=True)
        dz = self.action_input.backward(dhidden)
        layers.backward(self.trunk, dz, compute_parameter_gradients=True)

    def action_backward(self, dq: np.ndarray) -> np.ndarray:
        """Return daction (B, A) for dq (B, 1). The parameter gradients are left unchanged."""
        dhidden = layers.backward(self.head, dq, compute_parameter_gradients=False)
        return self.action_input.action_backward(dhidden)


@compiled
def soft_update(target_weights: np.ndarray, weights: np.ndarray, tau: float) -> None:
    """Polyak averaging: target_weights = (1 - tau) * target_weights + tau * weights."""
    rate = weights.dtype.type(tau)
    for i in range(len(weights)):
        target_weights[i] += rate * (weights[i] - target_weights[i])
