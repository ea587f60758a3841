"""One update against a reference implementation; critic inputs, sharing, normalization, state."""

import numpy as np
import pytest
from conftest import make_config, make_trained_trainer
from numpy.testing import assert_allclose, assert_array_equal

from maddpg_np.core.environment import AgentSpec
from maddpg_np.core.maddpg import Maddpg, make_sharing_groups
from maddpg_np.core.networks import Network
from maddpg_np.core.normalizer import ObservationNormalizer
from maddpg_np.core.replay import Transitions
from maddpg_np.evaluation.diagnostics import compute_diagnostics
from maddpg_np.gradcheck import find_instances, make_random_transitions

AGENTS = [AgentSpec("a", 3, 2), AgentSpec("b", 4, 1)]


def make_random_maddpg(config):
    """Return learners whose live and target networks all differ, a sample, and the RNG."""
    rng = np.random.default_rng(0)
    maddpg = Maddpg(config, AGENTS, rng, np.float64)
    for network in find_instances(Network, maddpg).values():
        network.weights[:] = rng.normal(0, 0.4, len(network.weights))
    return maddpg, make_random_transitions(AGENTS, rng), rng


def make_learners(agents):
    return Maddpg(make_config(), agents, np.random.default_rng(0)).learners


def copy_parameters(network):
    return [parameter.value.copy() for parameter in network.parameters().values()]


def relu(x):
    return np.maximum(x, 0)


def compute_reference_u(weights, obs):
    w1, b1, w2, b2, w3, b3 = weights
    return relu(relu(obs @ w1 + b1) @ w2 + b2) @ w3 + b3


def compute_reference_q(weights, context, action):
    w1, b1, w2, b2, w3, b3, w_action = weights
    layer_2_input = np.hstack([relu(context @ w1 + b1), 3 * action])
    h = relu(layer_2_input @ np.vstack([w2, w_action]) + b2)
    h = h - h.mean(axis=1, keepdims=True)
    return (h / np.sqrt(np.mean(h**2, axis=1, keepdims=True) + 1e-5) @ w3 + b3)[:, 0]


def compute_complex_step_gradient(loss, weights):
    gradients = [np.empty(array.shape) for array in weights]
    for n, array in enumerate(weights):
        for index in np.ndindex(array.shape):
            perturbed = [each.astype(complex) for each in weights]
            perturbed[n][index] += 1e-20j
            gradients[n][index] = loss(perturbed).imag / 1e-20
    return np.concatenate(gradients, axis=None)


@pytest.mark.parametrize("penalty_decay", [0, 2])
def test_update_matches_reference_implementation(penalty_decay):
    config = make_config(
        variant="improved", hidden=(6, 5), actor_hidden=(4, 7), layer_norm=True, action_scale=3,
        actor_lr=0.01, critic_lr=0.02, weight_decay=2, tau=0.3,
        action_penalty=0.1, penalty_decay=penalty_decay,
    )  # fmt: skip
    maddpg, sample, rng = make_random_maddpg(config)
    learner, other = maddpg.learners
    vars(learner.value_normalizer).update(scale=1.0, batch_count=1, update=lambda *_: None)
    learner.action_gradient_norm = 3.0
    actor, critic = copy_parameters(learner.actor), copy_parameters(learner.critic)
    target_actor = copy_parameters(learner.target_actor)
    target_critic = copy_parameters(learner.target_critic)

    next_own = np.tanh(compute_reference_u(target_actor, sample.next_obs[:, :3]))
    next_other = np.tanh(
        compute_reference_u(copy_parameters(other.target_actor), sample.next_obs[:, 3:])
    )
    next_q = compute_reference_q(target_critic, np.hstack([sample.next_obs, next_other]), next_own)
    y = sample.reward[:, 0] + sample.discount[:, 0] * next_q
    context = np.hstack([sample.obs, sample.action[:, 2:]])
    active = sample.active[:, 0]

    def compute_critic_loss(weights):
        return np.mean(
            active * (compute_reference_q(weights, context, sample.action[:, :2]) - y) ** 2
        )

    def compute_actor_loss(weights):
        u = compute_reference_u(weights, sample.obs[:, :3])
        penalty = 0.5**penalty_decay * 0.1 * 3 * np.mean(u**2, axis=1)
        return np.mean(active * (penalty - compute_reference_q(critic, context, np.tanh(u))))

    action = np.tanh(compute_reference_u(actor, sample.obs[:, :3]))
    dq_da = [
        compute_reference_q(critic, context, action + 1e-20j * e).imag / 1e-20 for e in np.eye(2)
    ]
    expected_norm = 0.99 * 3 + 0.01 * np.mean(active * np.hypot(*dq_da))

    batch, _ = maddpg.build_batches(sample, rng)
    losses = learner.compute_losses(batch, learner.compute_td_targets(batch), 0.5, rng)
    assert losses == pytest.approx((compute_critic_loss(critic), compute_actor_loss(actor)))
    learner.update(batch, 0.5, rng)
    assert learner.action_gradient_norm == pytest.approx(expected_norm, abs=1e-12)
    for live, target, initial, initial_target, loss, learning_rate in [
        (learner.critic, learner.target_critic, critic, target_critic, compute_critic_loss, 0.01),
        (learner.actor, learner.target_actor, actor, target_actor, compute_actor_loss, 0.005),
    ]:
        grads = compute_complex_step_gradient(loss, initial)
        decayed = (1 - 2 * learning_rate) * np.concatenate(initial, axis=None)
        expected = decayed - learning_rate * grads / (abs(grads) + 1e-8)  # Adam's first step.
        assert_allclose(live.grads, grads, atol=1e-12)
        assert_allclose(live.weights, expected, atol=1e-8)
        expected_target = 0.7 * np.concatenate(initial_target, axis=None) + 0.3 * expected
        assert_allclose(target.weights, expected_target, atol=1e-8)


def test_compute_losses_leaves_state_unchanged():
    maddpg, sample, rng = make_random_maddpg(make_config())
    maddpg.update(sample, 1, rng)
    before = {key: np.copy(value) for key, value in maddpg.state_dict().items()}
    for learner, batch in zip(maddpg.learners, maddpg.build_batches(sample, rng), strict=True):
        learner.compute_losses(batch, learner.compute_td_targets(batch), 1, rng)
    np.testing.assert_equal(maddpg.state_dict(), before)


def test_trainer_state_keys_are_those_of_the_file_format():
    adam_keys = "steps", "mean", "square"
    learner_keys = [
        "slope", "actor.weights", "target_actor.weights", "critic.weights", "target_critic.weights",
        *(f"{network}_adam.{key}" for network in ("actor", "critic") for key in adam_keys),
        "values.mean", "values.scale", "values.variance", "values.batches",
    ]  # fmt: skip
    replay_keys = [
        "added", "observation_count", "observations", "open_rows",
        "obs", "action", "reward", "discount", "active", "next_obs",
    ]  # fmt: skip
    assert set(make_trained_trainer(0, share=True).state_dict()) == {
        "obs", "steps", "episodes", "updates_due", "rng_state", "noise.normal", "noise.gumbel",
        "maddpg.updates", *(f"maddpg.normalizer.{key}" for key in ("statistics", "centre", "gain")),
        *(f"maddpg.learners.0.{key}" for key in learner_keys),
        *(f"replay.{key}" for key in replay_keys),
    }  # fmt: skip


@pytest.mark.parametrize("variant", ["improved", "maddpg"])
def test_critic_weight_layout_is_that_of_the_file_format(variant):
    critic = make_random_maddpg(make_config(variant=variant))[0].learners[0].critic
    dense_layers = [layer for layer in (*critic.trunk, *critic.head) if hasattr(layer, "w")]
    expected = [array for layer in dense_layers for array in (layer.w.value, layer.b.value)]
    expected.append(critic.action_input.w.value)
    assert_array_equal(critic.weights, np.concatenate(expected, axis=None))


def test_target_networks_start_as_copies():
    for learner in make_learners(AGENTS):
        assert_array_equal(learner.target_actor.weights, learner.actor.weights)
        assert_array_equal(learner.target_critic.weights, learner.critic.weights)
        assert not np.shares_memory(learner.target_actor.weights, learner.actor.weights)


def compute_layer_1_and_q(variant, field=None, column=None):
    """Run the first agent's critic, after adding 1 to one column of one field of the sample."""
    maddpg, sample, rng = make_random_maddpg(make_config(variant=variant, layer_norm=False))
    if field:
        getattr(sample, field)[:, column] += 1
    critic = maddpg.learners[0].critic
    batch = maddpg.build_batches(sample, rng)[0]
    q = critic.forward(batch.context, batch.action)
    return [*critic.trunk, *critic.head][1].x, q


OWN = 0
OTHER = -1


@pytest.mark.parametrize(
    ("variant", "field", "column", "changes_layer_1", "changes_q"),
    [
        ("improved", "action", OWN, False, True),
        ("improved", "action", OTHER, True, True),
        ("improved", "obs", OTHER, True, True),
        ("maddpg", "action", OWN, True, True),
        ("maddpg", "action", OTHER, True, True),
        ("ddpg", "action", OWN, False, True),
        ("ddpg", "obs", OWN, True, True),
        ("ddpg", "action", OTHER, False, False),
        ("ddpg", "obs", OTHER, False, False),
    ],
)
def test_critic_inputs_enter_at_expected_layer(variant, field, column, changes_layer_1, changes_q):
    before = compute_layer_1_and_q(variant)
    after = compute_layer_1_and_q(variant, field, column)
    changes = [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]
    assert changes == [changes_layer_1, changes_q]


def build_contexts(learner, obs, action, max_agents=128):
    obs, action = np.float32([obs]), np.float32([action])
    sample = Transitions(obs, action, obs, obs, obs, obs)
    rng = np.random.default_rng(0)
    return learner.batch_builder.build_batch(sample, action, max_agents, rng).context


def test_shared_critic_keeps_columns_of_other_agent_types():
    learner, _ = make_learners([AgentSpec(name, 1, 1) for name in ("a_0", "a_1", "b")])
    contexts = build_contexts(learner, [0, 1, 2], [3, 4, 5])
    assert contexts[:, :5].tolist() == [[0, 1, 2, 4, 5], [1, 0, 2, 3, 5]]


def test_group_larger_than_batch_is_subsampled():
    [learner] = make_learners([AgentSpec(f"a_{n}", 1, 1) for n in range(9)])
    all_rows = build_contexts(learner, range(9), range(9, 18), max_agents=9)
    sampled_rows = build_contexts(learner, range(9), range(9, 18), max_agents=4)
    assert len(np.unique(sampled_rows, axis=0)) == 4
    assert_array_equal(sampled_rows, all_rows[sampled_rows[:, 0].astype(int)])


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_shared_learner_gets_row_and_id_for_each_agent(is_symmetric):
    agents = [AgentSpec(f"a_{n}", 1, 1, is_symmetric=is_symmetric) for n in range(3)]
    [learner] = make_learners(agents)
    contexts = build_contexts(learner, [0, 1, 2], [3, 4, 5])
    assert contexts[:, :5].tolist() == [[0, 1, 2, 4, 5], [1, 2, 0, 5, 3], [2, 0, 1, 3, 4]]
    assert_array_equal(contexts[:, 5:], np.eye(3, 0 if is_symmetric else 3))


def test_agents_of_one_type_share_by_default():
    names = "adversary_0", "agent_0", "adversary_1", "agent_1", "agent_2", "ant", "bee"
    agents = [AgentSpec(name, 2 if name == "agent_2" else 1, 1) for name in names]
    assert make_sharing_groups(agents, None) == [[0, 2], [1, 3], [4], [5], [6]]
    assert make_sharing_groups(agents[:3], False) == [[0], [1], [2]]
    assert make_sharing_groups(agents[:3], True) == [[0, 1, 2]]


def test_observation_statistics_pool_active_agents_of_group():
    rng = np.random.default_rng(0)
    masked_agent = AgentSpec("b", 3, 2, discrete_branches=(2,), masked=True)
    agents = [AgentSpec("a_0", 1, 1), masked_agent, AgentSpec("a_1", 1, 1)]
    normalizer = ObservationNormalizer(agents, [[0, 2], [1]])
    obs = np.float32(rng.normal([1e4, 0, 0, 0, 1e4 + 3], [1, 50, 1, 1, 1], (200, 5)))
    active = rng.random((200, 3)) < 0.7
    for rows in np.split(np.arange(200), 20):
        normalizer.update(obs[rows], active[rows])
    normalizer.refit()
    normalized = normalizer.normalize(obs)
    for values in (normalized[:, [0, 4]][active[:, [0, 2]]], normalized[active[:, 1], 1]):
        assert_allclose([values.mean(), values.std()], [0, 1], atol=1e-3)
    assert_array_equal(normalized[:, 2:4], obs[:, 2:4])  # The action mask.


def test_popart_preserves_denormalized_q():
    maddpg, sample, rng = make_random_maddpg(make_config())
    maddpg.update(sample, 1, rng)
    learner = maddpg.learners[0]
    normalizer = learner.value_normalizer
    batch = maddpg.build_batches(sample, rng)[0]

    def compute_values():
        critics = learner.critic, learner.target_critic
        return [normalizer.denormalize(c.forward(batch.context, batch.action)) for c in critics]

    values_before, scale_before = compute_values(), normalizer.scale
    normalizer.update(1000 * batch.reward, batch.weight, learner.output_layers)
    assert normalizer.scale > 10 * scale_before
    assert_allclose(compute_values(), values_before, atol=1e-9)


def test_training_is_invariant_to_reward_scale():
    settings = {"warmup_steps": 100, "random_steps": 100, "update_every": 8}
    small, large = (
        make_trained_trainer(400, **settings, env_args={"reward_scale": scale}).maddpg
        for scale in (1 / 1024, 1024)
    )
    assert small.updates > 10
    assert_allclose(small.learners[0].actor.weights, large.learners[0].actor.weights, atol=1e-3)


def test_diagnostics_match_closed_form():
    settings = {"action_penalty": 0.5, "lr_decay": False, "warmup_steps": 10}
    trainer = make_trained_trainer(10, **settings, env_args={"names": ["a"]})
    [learner] = trainer.maddpg.learners
    for network in (learner.critic, learner.target_critic, learner.actor):
        network.weights[:] = 0
    learner.critic.output_layer.b.value[:] = 2
    learner.target_critic.output_layer.b.value[:] = 7
    learner.actor.layers[-1].b.value[:] = 3
    vars(learner.value_normalizer).update(mean=1.0, scale=10.0)
    learner.action_gradient_norm = 1.0
    trainer.replay.storage.reward[:] = 1
    trainer.replay.storage.discount[:] = 0.5
    y = (1 + 0.5 * 71 - 1) / 10
    expected = {"critic_loss": (2 - y) ** 2, "actor_loss": 4.5 - 2, "mean_q": 21, "saturated": 1}
    assert compute_diagnostics(trainer, trainer.obs) == pytest.approx(expected, rel=1e-5)
