"""Backward passes against finite differences, `gradcheck` against injected errors, and Adam."""

import numpy as np
import pytest
from conftest import make_config, run_cli
from numpy.testing import assert_allclose, assert_array_equal

from maddpg_np import Config, MaddpgError, gradcheck
from maddpg_np.config import VARIANTS
from maddpg_np.core import layers
from maddpg_np.core.adam import Adam
from maddpg_np.core.layers import ActionInputLayer, Dense, LayerNorm, Parameter
from maddpg_np.core.learner import Learner
from maddpg_np.core.networks import Actor, Critic, soft_update


def assert_gradient(forward, x, dy, dx):
    """Assert that dx is the gradient of sum(dy * forward(x))."""
    delta = 1e-6 * np.random.default_rng(1).normal(size=x.shape)
    expected = np.sum(dy * (forward(x + delta) - forward(x - delta))) / 2
    assert_allclose(np.sum(dx * delta), expected, rtol=1e-6)


def sample_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def get_max_error(variant, case, **settings):
    config = make_config(**{"variant": variant, "layer_norm": True} | settings)
    return max(gradcheck.check_gradients(config, case).values())


def patch_after(monkeypatch, owner, method_name, action):
    """Call `action(instance)` after each call of a method."""
    original = getattr(owner, method_name)

    def method(instance, *arguments):
        original(instance, *arguments)
        action(instance)

    monkeypatch.setattr(owner, method_name, method)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("output_size", [1, 2])
def test_dense_gradients_match_finite_differences(relu, output_size):
    def forward(x, w, b):
        return np.maximum(x @ w + b, 0 if relu else -np.inf)

    x, w, b, dy = sample_arrays((5, 3), (3, output_size), output_size, (5, output_size))
    layer = Dense(w, b, relu, is_first=False)
    assert_allclose(layer.forward(x), forward(x, w, b))
    dx = layer.backward(dy.copy(), compute_parameter_gradients=True)
    assert_gradient(lambda x: forward(x, w, b), x, dy, dx)
    assert_gradient(lambda w: forward(x, w, b), w, dy, layer.w.grad)
    assert_gradient(lambda b: forward(x, w, b), b, dy, layer.b.grad)


def test_action_input_layer_equals_dense_layer_on_concatenated_inputs():
    hidden, action, w, b, dy = sample_arrays((5, 3), (5, 2), (5, 4), 4, (5, 4))
    z = hidden @ w[:3] + b
    layer = ActionInputLayer(w[3:], scale=3)
    assert_allclose(
        layer.forward(z, action), np.maximum(np.hstack([hidden, 3 * action]) @ w + b, 0)
    )
    dz = layer.backward(dy.copy())
    daction = layer.action_backward(dy.copy())
    assert_gradient(lambda z: layer.forward(z, action), z, dy, dz)
    assert_gradient(lambda action: layer.forward(z, action), action, dy, daction)
    assert_gradient(lambda w: ActionInputLayer(w, 3).forward(z, action), w[3:], dy, layer.w.grad)


@pytest.mark.parametrize(
    ("forward", "backward"),
    [(np.tanh, layers.tanh_backward), (layers.softmax_forward, layers.softmax_backward)],
)
def test_activation_gradients_match_finite_differences(forward, backward):
    x, dy = sample_arrays((5, 3), (5, 3))
    assert_gradient(forward, x, dy, backward(dy, forward(x)))


def test_layer_norm_standardizes_rows_and_matches_finite_differences():
    x, dy = sample_arrays((5, 7), (5, 7))
    layer = LayerNorm()
    y = layer.forward(3 * x + 2)
    assert_allclose([y.mean(axis=1), y.std(axis=1)], [[0] * 5, [1] * 5], atol=1e-5)
    layer.forward(x)
    assert_gradient(layer.forward, x, dy, layer.backward(dy.copy(), True))


@pytest.mark.parametrize("case", gradcheck.CASES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_gradients_match_finite_differences(variant, case):
    assert get_max_error(variant, case) < 1e-6


def test_deep_network_gradients_match_finite_differences():
    settings = {"hidden": (7, 6, 8), "actor_hidden": (5, 4), "layer_norm": False}
    assert get_max_error("improved", "separate", **settings) < 1e-6


@pytest.mark.parametrize(
    ("name", "wrong_function"),
    [
        ("tanh_backward", lambda dy, y: dy * (1 + y * y)),
        ("relu_backward", lambda dy, y: None),
        ("layer_norm_backward", lambda dy, y, std: None),
        ("softmax_backward", lambda dy, y: dy * y),
        ("sum_rows", lambda x, out: np.mean(x, axis=0, out=out)),
    ],
)
def test_gradcheck_detects_injected_error(monkeypatch, name, wrong_function):
    monkeypatch.setattr(layers, name, wrong_function)
    assert get_max_error("improved", "discrete") > 1e-2


def test_gradcheck_detects_wrong_agent_action_in_backward_pass(monkeypatch):
    original = Critic.backward

    def backward(critic, dq):  # The context ends with another agent's action.
        action_size = critic.action_input.scaled_action.shape[1]
        critic.action_input.scaled_action = critic.trunk[0].x[:, -action_size:]
        original(critic, dq)

    monkeypatch.setattr(Critic, "backward", backward)
    assert get_max_error("improved", "separate") > 1e-2


def test_gradcheck_names_wrong_parameters(monkeypatch):
    monkeypatch.setattr(layers, "tanh_backward", lambda dy, y: dy)
    with pytest.raises(MaddpgError, match=r"wrong for actor\.layers\.0\.w, .*\.2\.b \(improved"):
        gradcheck.gradcheck(Config(variant="improved"))


def test_gradcheck_names_optimized_array_without_effect_on_loss(monkeypatch):
    def add_optimizer(learner):
        learner.extras = {"unused": [Adam(np.ones(3), np.zeros(3))]}

    patch_after(monkeypatch, Learner, "__init__", add_optimizer)
    with pytest.raises(MaddpgError, match=r"extras\.unused\.0: optimized, but with no effect"):
        gradcheck.gradcheck(Config(variant="ddpg"))


def test_gradcheck_names_parameter_missing_from_parameters(monkeypatch):
    patch_after(monkeypatch, Actor, "__init__", lambda a: setattr(a, "gain", Parameter(np.ones(2))))
    with pytest.raises(MaddpgError, match=r"actor\.gain is missing from parameters\(\)"):
        gradcheck.gradcheck(Config(variant="ddpg"))


def test_gradcheck_names_unsaved_moving_average(monkeypatch):
    reset = lambda learner: setattr(learner, "action_gradient_norm", 0.0)  # noqa: E731
    patch_after(monkeypatch, Learner, "load_state_dict", reset)
    with pytest.raises(MaddpgError, match=r"changes learners\.0\.action_gradient_norm, but"):
        gradcheck.gradcheck(Config(variant="ddpg"))


@pytest.mark.parametrize("period", [2, 3, 100])
def test_gradcheck_names_unsaved_update_counter(monkeypatch, period):
    def count_update(learner):
        learner.counter = (learner.counter + 1) % period

    patch_after(monkeypatch, Learner, "__init__", lambda learner: setattr(learner, "counter", 0))
    patch_after(monkeypatch, Learner, "update", count_update)
    with pytest.raises(MaddpgError, match=r"changes learners\.0\.counter, but"):
        gradcheck.gradcheck(Config(variant="ddpg"))


def test_gradcheck_uses_given_settings(monkeypatch):
    monkeypatch.setattr(layers, "layer_norm_backward", lambda dy, y, std: None)
    gradcheck.gradcheck(Config(variant="ddpg", layer_norm=False))
    with pytest.raises(MaddpgError, match="the gradient is wrong"):
        gradcheck.gradcheck(Config(variant="ddpg", layer_norm=True))


@pytest.mark.parametrize("preset", ["tuned", "textbook"])
def test_gradcheck_covers_layer_norm_on_and_off(preset):
    configs = gradcheck.generate_configs(Config(variant="ddpg", preset=preset))
    assert {config.layer_norm for _, config in configs} == {True, False}


def test_gradcheck_command_prints_each_variant_and_case():
    result = run_cli("gradcheck")
    assert result.returncode == 0
    rows = [line.split()[:2] for line in result.stdout.splitlines()]
    assert all([variant, case] in rows for variant in VARIANTS for case in gradcheck.CASES)


def test_adam_matches_closed_form():
    weights = np.array([1.0, -2.0])
    grads = np.array([0.5, -4.0])
    adam = Adam(weights, grads)
    adam.step(0.1)
    assert_allclose(weights, [0.9, -1.9], rtol=1e-7)  # The first step equals the learning rate.
    grads[:] = -1, -4
    adam.step(0.1)
    # m = (0.045 - 0.1) / 0.19 = -0.289474; v = (0.00024975 + 0.001) / 0.001999 = 0.790688^2
    assert_allclose(weights, [0.9 + 0.1 * 0.289474 / 0.790688, -1.8], rtol=1e-6)


def test_adam_flushes_denormal_moments():
    adam = Adam(*np.ones((2, 4), np.float32))
    adam.step(0.1)
    adam.grads[:] = 0
    for _ in range(700):
        adam.step(0.1)
    assert_array_equal(adam.first_moment, 0)


def test_soft_update_interpolates_by_tau():
    target = np.array([0.0, 10.0])
    soft_update(target, np.array([4.0, 2.0]), 0.25)
    assert target.tolist() == [1, 8]
