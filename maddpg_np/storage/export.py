"""Converts the live networks to the arrays of policy.npz and critic.npz (see docs/files.md).

Input normalization and agent IDs are folded into the layers. Readers may change the networks, so
each export is checked against the forward pass that the file format defines.
"""

from collections.abc import Sequence

import numpy as np

from ..core.environment import AgentSpec
from ..core.layers import LAYER_NORM_EPSILON, Dense, Layer, LayerNorm
from ..core.learner import Learner
from ..core.maddpg import Maddpg
from ..core.state import add_prefix
from ..errors import MaddpgError
from .files import Arrays

LayerWeights = tuple[np.ndarray, np.ndarray]  # w and b.
MAX_CRITIC_COPIES = 8  # Further agents of a group store only their first bias.


def get_layer_weights(layers: Sequence[Layer]) -> list[LayerWeights]:
    weights = []
    for layer in layers:
        if not isinstance(layer, Dense):
            raise ValueError(f"it has a {type(layer).__name__} layer")
        weights.append((layer.w.value.astype(float), layer.b.value.astype(float)))
    return weights


def run_exported_network(
    weights: list[LayerWeights], x: np.ndarray, action: np.ndarray | None = None, epsilon: float = 0
) -> np.ndarray:
    """Run the format's forward pass. A critic has `action` as an input of layer 1."""
    *hidden_layers, (output_w, output_b) = weights
    for index, (w, b) in enumerate(hidden_layers):
        if index == 1 and action is not None:
            x = np.hstack([x, action])
        x = np.maximum(x @ w + b, 0)
    if epsilon:
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + epsilon)
    return x @ output_w + output_b


def check_allclose(live: np.ndarray, exported: np.ndarray) -> None:
    if not np.linalg.norm(live - exported) <= 1e-4 * np.linalg.norm(live) + 1e-7:
        raise ValueError("its forward pass differs from the format's")


def make_test_input(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((32, size), np.float32)


def fold_normalization(
    w: np.ndarray, b: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray
) -> LayerWeights:
    """Return the layer that computes ((x - mean) * inverse_std) @ w + b from x."""
    scaled_w = inverse_std[:, None] * w
    return scaled_w, b - mean @ scaled_w


def name_layers(weights: list[LayerWeights]) -> Arrays:
    arrays = {}
    for index, (w, b) in enumerate(weights):
        arrays[f"w{index}"] = w.astype(np.float32)
        arrays[f"b{index}"] = b.astype(np.float32)
    return arrays


def get_actor_weights(learner: Learner) -> list[LayerWeights]:
    actor = learner.actor
    obs = make_test_input(learner.batch_builder.obs_size)
    try:
        weights = get_layer_weights(actor.layers)
        u = run_exported_network(weights, obs)
        check_allclose(actor.compute_preactivation(obs), u)
        if not actor.agent.discrete_branches:
            check_allclose(actor.act(obs), np.tanh(u))
    except ValueError as reason:
        raise MaddpgError(
            f"policy.npz cannot express this actor: {reason}, and the format has only dense "
            "layers, with ReLU between them and tanh at the end"
        ) from None
    return weights


def export_policy(maddpg: Maddpg) -> Arrays:
    arrays: Arrays = {"agents": np.array([agent.name for agent in maddpg.agents])}
    if any(agent.spaces for agent in maddpg.agents):
        arrays["spaces"] = np.array([agent.spaces.encode() for agent in maddpg.agents])
    normalizer = maddpg.normalizer
    for learner in maddpg.learners:
        (w, b), *later_layers = get_actor_weights(learner)
        one_hot = learner.batch_builder.group_columns.one_hot
        serves_all_agents = len(maddpg.learners) == 1 and not one_hot.size
        for member_index, i in enumerate(learner.group[:1] if serves_all_agents else learner.group):
            agent = maddpg.agents[i]
            columns = normalizer.obs_slices[i]
            agent_b = b + one_hot[member_index] @ w[agent.obs_size :]
            normalization = normalizer.mean[columns], normalizer.inverse_std[columns]
            first_layer = fold_normalization(w[: agent.obs_size], agent_b, *normalization)
            arrays |= add_prefix(f"a{i}_", name_layers([first_layer, *later_layers]))
            arrays |= add_prefix(f"a{i}_", describe_action_space(agent))
    return arrays


def describe_action_space(agent: AgentSpec) -> Arrays:
    values: Arrays = {}
    if agent.low:
        values |= {"low": agent.low, "high": agent.high}
    if len(agent.discrete_branches) == 1:
        values["start"] = agent.start[0]
    elif agent.discrete_branches:
        values |= {"start": agent.start, "choices": agent.discrete_branches}
    if agent.masked:
        values["masked"] = True
    return {key: np.array(value) for key, value in values.items()}


def export_critic(maddpg: Maddpg) -> Arrays | None:
    """Return each agent's Q of the joint input, or None if the format cannot express a critic."""
    low, high = np.hstack([agent.bounds for agent in maddpg.agents])
    action_range = np.where(high > low, high - low, np.inf)
    mean = np.hstack([maddpg.normalizer.mean, (low + high) / 2])
    inverse_std = np.hstack([maddpg.normalizer.inverse_std, 2 / action_range])
    arrays: Arrays = {
        "agents": np.array([agent.name for agent in maddpg.agents]),
        "first_of_group": np.empty(len(maddpg.agents), int),
        "layer_norm": LAYER_NORM_EPSILON if maddpg.config.layer_norm else 0.0,
    }
    try:
        for learner in maddpg.learners:
            arrays["first_of_group"][learner.group] = learner.group[0]
            arrays |= export_group_critics(learner, mean, inverse_std, arrays["layer_norm"])
    except ValueError:
        return None
    return arrays


def export_group_critics(
    learner: Learner, mean: np.ndarray, inverse_std: np.ndarray, epsilon: float
) -> Arrays:
    """`mean` and `inverse_std` normalize the joint input: all observations, then all actions."""
    critic = learner.critic
    builder = learner.batch_builder
    stack = [layer for layer in (*critic.trunk, *critic.head) if not isinstance(layer, LayerNorm)]
    (w0, b0), (w1, b1), *later_layers = get_layer_weights(stack)
    # The format has weights for the own action in both of these layers. One of the two is zero.
    action_size = learner.actor.agent.action_size
    action_w = [np.zeros((action_size, len(b0))), np.zeros((action_size, len(b1)))]
    action_w[builder.action_layer - 1][:] = critic.action_input.scale * critic.action_input.w.value

    context = make_test_input(len(w0))
    action = make_test_input(action_size)
    weights = [
        (np.vstack([w0, action_w[0]]), b0),
        (np.vstack([w1, action_w[1]]), b1),
        *later_layers,
    ]
    exported_q = run_exported_network(weights, np.hstack([context, action]), action, epsilon)
    check_allclose(critic.forward(context, action), exported_q)

    output_w, output_b = later_layers.pop()
    value_normalizer = learner.value_normalizer
    later_layers.append((value_normalizer.scale * output_w, value_normalizer.denormalize(output_b)))
    context_size = len(builder.first_context_columns)
    arrays: Arrays = {}
    for member_index, i in enumerate(learner.group[:MAX_CRITIC_COPIES]):
        # Move the rows of the first layer to the columns of the joint input that they multiply.
        own = builder.action_offset + builder.group_columns.action[member_index]
        joint_w = np.zeros((len(mean), len(b0)))
        joint_w[builder.get_context_columns(member_index)] = w0[:context_size]
        joint_w[own] += action_w[0]
        first_w, first_b = fold_normalization(joint_w, b0, mean, inverse_std)
        own_w, second_b = fold_normalization(action_w[1], b1, mean[own], inverse_std[own])
        weights = [(first_w, first_b), (np.vstack([w1, own_w]), second_b), *later_layers]
        arrays |= add_prefix(f"c{i}_", name_layers(weights))
    agent_id_biases = builder.group_columns.one_hot @ w0[context_size:]
    for i, bias in zip(learner.group, agent_id_biases, strict=True):
        arrays[f"c{i}_b0"] = np.float32(first_b + bias)
    return arrays
