"""TD targets, the replay buffer, schedules and noise; and that the loop as a whole learns."""

import numpy as np
import pytest
from conftest import (
    TINY_SETTINGS,
    TOY_ENVS,
    get_replay_field,
    make_config,
    make_trained_trainer,
    read_checkpoint_array,
)
from numpy.testing import assert_allclose, assert_array_equal

from maddpg_np import Config, MaddpgError, load_policy, train
from maddpg_np.core.environment import AgentSpec, Step
from maddpg_np.core.maddpg import Maddpg
from maddpg_np.core.noise import ActionNoise
from maddpg_np.core.replay import ReplayBuffer
from maddpg_np.core.trainer import Trainer
from maddpg_np.envs.tennis import TENNIS_AGENTS

ONE_AGENT = [AgentSpec("a", 1, 1)]


def make_step(reward, next_obs, terminated=False, truncated=False, next_obs_valid=True):
    """Return a Step of environments with one agent, from scalars or a value per environment."""
    next_obs = np.float32(next_obs).reshape(-1, 1)
    reward, terminated, truncated, active, valid = (
        np.full(next_obs.shape, np.reshape(value, (-1, 1)))
        for value in (np.float64(reward), terminated, truncated, True, next_obs_valid)
    )
    done = (terminated | truncated)[:, 0]
    return Step(reward, next_obs, terminated, truncated, active, valid[:, 0], done, next_obs)


def add_step(replay, obs, *arguments, **flags):
    obs = np.float32(obs).reshape(-1, 1)
    replay.add(obs, np.zeros_like(obs), make_step(*arguments, **flags))


@pytest.mark.parametrize(
    ("terminated", "truncated", "bootstrap_timeouts", "expected"),
    [
        (False, True, True, 10),
        (False, True, False, 1),
        (True, False, True, 1),
        (True, True, True, 1),
    ],
)
def test_td_target_bootstraps_unless_terminal(terminated, truncated, bootstrap_timeouts, expected):
    rng = np.random.default_rng(0)
    config = make_config(n_step=1, gamma=0.9, bootstrap_timeouts=bootstrap_timeouts)
    maddpg = Maddpg(config, ONE_AGENT, rng)
    replay = ReplayBuffer(ONE_AGENT, config)
    [learner] = maddpg.learners
    learner.value_normalizer.scale = 1
    learner.target_critic.weights[:] = 0
    learner.target_critic.output_layer.b.value[:] = 10
    add_step(replay, 0, 1, 1, terminated=terminated, truncated=truncated)
    [batch] = maddpg.build_batches(replay.sample(4, rng), rng)
    assert_allclose(learner.compute_td_targets(batch), expected)


def test_transition_does_not_span_episodes():
    replay = make_trained_trainer(4, n_step=1, env_args={"names": ["a"]}).replay
    assert get_replay_field(replay, "obs") == [0, 1, 2, 0]
    assert get_replay_field(replay, "next_obs") == [1, 2, 3, 1]


@pytest.mark.parametrize("seed", range(6))
def test_n_step_returns_match_reference_through_wraparound_trimming_and_reloading(seed):
    rng = np.random.default_rng(seed)
    num_envs, n_step, gamma = 3, 4, 0.5
    config = make_config(replay_size=17, courts=num_envs, n_step=n_step, gamma=gamma)
    replay = ReplayBuffer(ONE_AGENT, config)
    history = []
    outcomes = ["terminated", "truncated", "invalid", *["running"] * 2 * seed]
    for t in range(60):
        obs = 100 * np.arange(num_envs) + t  # An observation encodes its environment and step.
        reward = rng.normal(size=num_envs)
        outcome = rng.choice(outcomes, num_envs)
        flags = {
            "terminated": outcome == "terminated",
            "truncated": np.isin(outcome, ["truncated", "invalid"]),
            "next_obs_valid": outcome != "invalid",
        }
        add_step(replay, obs, reward, obs + 1, **flags)
        if t == 30:  # Trimming ends the pending returns, as a truncation does.
            replay.trim_to_bytes(500)
            assert 0 < len(replay) < 17
            outcome = np.where(outcome == "running", "truncated", outcome)
        history.append((reward, outcome))
        state = replay.state_dict()
        replay = ReplayBuffer(ONE_AGENT, config)
        replay.load_state_dict(state)

        stored = np.hstack(replay.get_transitions(np.arange(len(replay))))
        for stored_obs, _, n_step_return, discount, _, next_obs in stored:
            env_index, start = divmod(int(stored_obs), 100)
            rewards, last_outcome = [], "running"
            for step_rewards, step_outcomes in history[start : start + n_step]:
                if last_outcome == "running":
                    last_outcome = step_outcomes[env_index]
                    rewards += [step_rewards[env_index]] * int(last_outcome != "invalid")
            assert rewards
            assert n_step_return == pytest.approx(np.polyval(rewards[::-1], gamma), abs=1e-5)
            assert discount == (0 if last_outcome == "terminated" else gamma ** len(rewards))
            assert next_obs == stored_obs + len(rewards)
    assert replay.insert_count > 3 * len(replay)


def test_replay_buffer_stores_consecutive_observations_once():
    replay = ReplayBuffer(ONE_AGENT, make_config())
    for t in range(10):
        add_step(replay, t, 0, t + 1)
    add_step(replay, -1, 0, 11)  # As when an agent leaves: obs differs from the last next_obs.
    assert replay.state_dict()["observations"][:, 0].tolist() == [*range(11), -1, 11]


def test_replay_buffer_rejects_stored_index_out_of_range():
    replay = ReplayBuffer(ONE_AGENT, make_config(n_step=1))
    with pytest.raises(ValueError, match="open_rows"):
        replay.load_state_dict(replay.state_dict() | {"open_rows": np.array([[10**9]])})


def test_replay_sampling_is_uniform():
    replay = ReplayBuffer(ONE_AGENT, make_config(courts=10, n_step=1))
    add_step(replay, range(1, 11), 0, range(10))
    sampled = replay.sample(50_000, np.random.default_rng(0)).obs[:, 0].astype(int)
    assert_allclose(np.bincount(sampled) / len(sampled), [0] + [0.1] * 10, atol=0.006)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"update_every": 0.5}, 200),
        ({"update_every": 4}, 25),
        ({}, 200),
        ({"updates_per_episode": 2.5}, 82),  # 33 episodes of 3 steps end after the warm-up.
    ],
)
def test_update_count_follows_settings(settings, expected):
    trainer = make_trained_trainer(109, warmup_steps=10, hidden=(4, 4), **settings)
    assert trainer.maddpg.updates == 1 + expected


def test_bandit_with_offset_observations_is_learned(tmp_path):
    config = Config(env=TOY_ENVS, env_args={"kind": "OneStepEnv", "offset": 30}, steps=15_000)
    obs = np.full((5, 2, 1), 30) + np.arange(-2, 3)[:, None, None] / 2
    assert_allclose(load_policy(train(config, tmp_path))(obs), 0.3, atol=0.1)


@pytest.mark.parametrize("share", [True, False])
def test_exploration_noise_is_zero_mean_independent_and_scaled_to_bounds(share):
    rng = np.random.default_rng(0)
    maddpg = Maddpg(make_config(share=share), TENNIS_AGENTS, rng)
    noise = ActionNoise(TENNIS_AGENTS, 4000, rng).get_scaled_noise(0.2)
    actions = maddpg.act(np.zeros((4000, 48), np.float32), noise)
    assert_allclose(actions.mean(axis=0), 0, atol=0.02)
    assert_allclose(np.cov(actions.T), 0.04 * np.eye(4), atol=0.004)
    unscaled = AgentSpec("a", 1, 4, (0,) * 4, (100,) * 4).unscale_action(actions)
    assert_allclose(unscaled.std(axis=0), 0.2 * 50, rtol=0.05)


def collect_noisy_actions(step_count, **settings):
    """Return the actions (step_count, 4000) of an actor that outputs 0 and is never updated."""
    config = make_config(courts=4000, warmup_steps=10**9, hidden=(2, 2), **settings)
    obs = np.zeros((4000, 1), np.float32)
    actions = []
    trainer = Trainer(config, ONE_AGENT, obs)
    trainer.maddpg.learners[0].actor.weights[:] = 0
    loop = trainer.train(lambda action: actions.append(action[:, 0]) or make_step(0, obs))
    for _ in range(step_count):
        next(loop)
    return np.array(actions)


@pytest.mark.parametrize(
    ("settings", "expected_std"),
    [
        ({}, [0.2, 0.15, 0.1, 0.05]),
        ({"noise_decay": 2}, [0.2, 0.1125, 0.05, 0.0125]),
        ({"lr_decay": False}, 0.2),
    ],
)
def test_exploration_noise_follows_schedule(settings, expected_std):
    actions = collect_noisy_actions(4, steps=16_000, random_steps=0, noise=0.2, **settings)
    assert_allclose(actions.std(axis=1), expected_std, rtol=0.04)


@pytest.mark.parametrize("correlation", [0, 0.7])
def test_exploration_noise_has_configured_autocorrelation(correlation):
    actions = collect_noisy_actions(3, random_steps=0, noise=0.1, noise_memory=correlation)
    assert_allclose(np.corrcoef(actions)[0], [1, correlation, correlation**2], atol=0.04)


def test_random_steps_cover_action_range_and_then_end():
    first, *later = collect_noisy_actions(3, random_steps=4000, noise=0)
    assert np.histogram(first, 4, (-1, 1))[0].min() > 600
    assert not np.any(later)


@pytest.mark.parametrize(
    ("lr_decay", "first", "last"), [(True, 1 - 192 / 1600, 8 / 1600), (False, 1, 1)]
)
def test_learning_rate_decays_linearly(tmp_path, monkeypatch, lr_decay, first, last):
    factors = []
    original = Maddpg.update

    def update(maddpg, sample, decay_factor, rng):
        factors.append(decay_factor)
        original(maddpg, sample, decay_factor, rng)

    monkeypatch.setattr(Maddpg, "update", update)
    train(Config(**TINY_SETTINGS | {"update_every": 8}, courts=8, lr_decay=lr_decay), tmp_path)
    del factors[0]  # The first step after the warm-up has one extra update.
    assert_allclose(factors, np.linspace(first, last, len(factors)))


def test_evaluation_frequency_does_not_change_training(tmp_path):
    def train_weights(eval_every):
        config = Config(**TINY_SETTINGS | {"eval_every": eval_every})
        return read_checkpoint_array(
            train(config, tmp_path / str(eval_every)).folder, "actor.weights"
        )

    assert_array_equal(train_weights(100), train_weights(10_000))


@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_nan_from_environment_names_step_and_agent_and_saves_run(tmp_path, fault):
    config = Config(
        **TINY_SETTINGS, env=TOY_ENVS, courts=4, env_args={"fault": fault, "fault_step": 301}
    )
    with pytest.raises(MaddpgError, match=f"at step 1,200: the {fault} of b is NaN"):
        train(config, tmp_path)
    for key in ("replay.observations", "replay.reward"):
        assert np.isfinite(read_checkpoint_array(tmp_path, key)).all()
    assert len((tmp_path / "episodes.csv").read_text().splitlines()) == 1 + 400
    assert len(load_policy(tmp_path).actors) == 2


def test_nan_weight_names_step_and_agent_and_is_not_saved(tmp_path, monkeypatch):
    original = Trainer.get_gradient_steps

    def inject_nan(trainer, finished_episodes):
        if trainer.steps == 1000:
            trainer.maddpg.learners[1].critic.trunk[0].w.value[3, 4] = np.nan
        return original(trainer, finished_episodes)

    monkeypatch.setattr(Trainer, "get_gradient_steps", inject_nan)
    with pytest.raises(MaddpgError, match=r"at step 1,0\d\d: a weight of left is NaN"):
        train(Config(**TINY_SETTINGS, courts=8, share=False), tmp_path)
    assert np.isfinite(read_checkpoint_array(tmp_path, "1.critic.weights")).all()
    assert np.isfinite(load_policy(tmp_path)(np.ones((2, 24)))).all()


def test_textbook_preset_learns_tennis(tmp_path):
    result = train(Config(preset="textbook", steps=30_000), tmp_path)
    assert result.summary["policy_length"] > 40  # Random actions give 18.
