"""Baselines, standard errors, evaluation budgets, episode statistics and training warnings."""

import json

import gymnasium
import numpy as np
import pytest
from conftest import SHARED, TINY_SETTINGS, TOY_ENVS, make_config, needs_shared
from gymnasium.spaces import Box
from numpy.testing import assert_allclose
from toy_envs import ToyEnv

from maddpg_np import Config, evaluate, train
from maddpg_np.core.environment import AgentSpec
from maddpg_np.envs import open_env
from maddpg_np.envs.tennis import TennisEnv
from maddpg_np.evaluation.baselines import get_training_warning, make_baseline_policy
from maddpg_np.evaluation.episodes import EpisodeMonitor
from maddpg_np.evaluation.evaluator import Evaluator
from maddpg_np.evaluation.metrics import compute_standard_error, summarize_episodes
from maddpg_np.evaluation.rollout import collect_episodes, generate_episodes
from maddpg_np.storage.tables import read_csv

CASES = f"gymnasium:{SHARED / 'gym_cases.py'}"


def train_tiny(run_directory, **settings):
    return train(Config(**TINY_SETTINGS | {"courts": 4} | settings), run_directory)


def make_counter_env(episode_length, get_info=lambda episode_index: {}, scenario_count=365):
    """Return an environment class, and a list of the episode index of every step that it takes.

    As with a data set of scenarios, reset() advances the index, which is also the reward.
    """
    step_log = []

    class CounterEnv(gymnasium.Env):
        observation_space = Box(-1, 1, (1,))
        action_space = Box(-1, 1, (1,))
        episode_index = -1

        def reset(self, *, seed=None, options=None):
            self.episode_index = (self.episode_index + 1) % scenario_count
            self.step_count = 0
            return np.zeros(1, np.float32), {}

        def step(self, action):
            step_log.append(self.episode_index)
            self.step_count += 1
            truncated = self.step_count == episode_length
            info = get_info(self.episode_index)
            return np.zeros(1, np.float32), float(self.episode_index), False, truncated, info

    return CounterEnv, step_log


class ConstantRewardEnv(ToyEnv):
    def compute_reward(self, action):
        return 1.0


def test_baselines_match_closed_form_and_are_printed(tmp_path, capsys):
    summary = train_tiny(tmp_path, env=TOY_ENVS).summary
    assert summary["idle_score"] == pytest.approx(-3 * 0.3**2)
    expected_random_score = -3 * (1 / 3 + 0.3**2)
    assert abs(summary["random_score"] - expected_random_score) < 3 * summary["random_score_se"]
    assert summary["random_length"] == summary["idle_length"] == 3
    assert "no-op policy -0.27" in capsys.readouterr().out


def test_baseline_policies_respect_bounds_and_masks():
    bounded = AgentSpec("a", 1, 3, (-4, 15, -1), (4, 60, 3))
    masked = AgentSpec("b", 3, 3, discrete_branches=(3,), start=(0,), masked=True)
    obs = np.float32([[9, 0, 1, 1]] * 999)
    [noop] = make_baseline_policy([bounded, masked], None)(obs[:1])
    assert [*bounded.unscale_action(noop[:3]), masked.unscale_action(noop[3:])] == [0, 15, 0, 1]
    samples = make_baseline_policy([bounded, masked], np.random.default_rng(0))(obs)[:, 3:]
    assert_allclose(samples.mean(axis=0), [0, 0.5, 0.5], atol=0.05)


def test_evaluate_reuses_baselines_only_in_the_runs_environment(tmp_path):
    summary = train_tiny(tmp_path, env=TOY_ENVS).summary
    (tmp_path / "summary.json").write_text(json.dumps(summary | {"idle_score": 123}))
    assert evaluate(tmp_path, 2)["idle_score"] == 123
    assert evaluate(tmp_path, 2, env=TOY_ENVS)["idle_score"] == 123
    assert evaluate(tmp_path, 2, env_args={"length": 5})["idle_score"] == pytest.approx(-0.45)


def test_policy_no_better_than_noop_gets_a_warning(tmp_path, capsys):
    class ActionCostEnv(ToyEnv):
        def compute_reward(self, action):
            return -abs(action[0])

    warning = train_tiny(tmp_path, env=ActionCostEnv, final_episodes=20).summary["warning"]
    assert "not significantly better than the no-op policy" in warning
    assert warning in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "eval_scores", "expected"),
    [
        ({}, [1, 8, 9, 9, 9, 9], ""),
        ({}, [1, 2, 3, 5, 7, 9], "still rising"),
        ({"ending": "target"}, [1, 2, 3, 5, 7, 9], ""),
        ({"policy_score": 5}, [1, 2, 3, 5, 4, 9], ""),  # The last evaluation was an outlier.
        ({"policy_score": 1, "policy_score_se": 0.6}, [1], "better than the no-op policy."),
        ({"policy_score": -5}, [1], "the random policy or the no-op policy"),
        ({"policy_score": -5, "competitive": True}, [1], ""),
        ({"policy_score_se": None, "policy_episodes": 1}, [1], "too few episodes"),
        ({"idle_score_se": None}, [1], "better than the no-op policy."),
        ({"policy_success_rate": 0.0}, [1], "success rate is 0"),
        ({"policy_success_rate": 0.1}, [1], ""),
    ],
)
def test_training_warning(changes, eval_scores, expected):
    summary = {"policy_score": 9, "policy_score_se": 0.1, "policy_episodes": 50}
    summary |= {"idle_score": 0, "idle_score_se": 0, "random_score": -3, "random_score_se": 0.1}
    summary |= {"ending": "length", "competitive": False}
    warning = get_training_warning(summary | changes, np.array(eval_scores))
    assert expected in warning and bool(warning) == bool(expected)


@needs_shared
def test_noise_only_run_reports_too_few_episodes(tmp_path):
    config = Config(env=f"{CASES}:NoiseOnly", steps=1000, hidden=(8, 8), workers=0)
    assert "too few episodes" in train(config, tmp_path).summary["warning"]


def test_interval_covers_mean_of_correlated_episodes():
    rng = np.random.default_rng(0)
    samples = [np.repeat(rng.normal(size=10), 10) for _ in range(500)]
    assert np.mean([abs(x.mean()) < 1.96 * compute_standard_error(x) for x in samples]) > 0.88


@pytest.mark.parametrize("failure_rate", [0.005, 0.02, 0.05, 0.2])
def test_interval_covers_mean_with_rare_failures(failure_rate):
    rng = np.random.default_rng(0)
    baselines = {"random_score": 0, "idle_score": -10}
    covered = []
    for scores in 2.65 * (rng.random((400, 100)) > failure_rate):
        result = summarize_episodes({"score": scores, "length": np.ones(100)}, baselines)
        covered.append(abs(result["score"] - 2.65 * (1 - failure_rate)) < 1.96 * result["score_se"])
    assert np.mean(covered) > 0.93


def test_standard_error_of_normal_sample_is_near_the_textbook_value():
    rng = np.random.default_rng(0)
    errors = [compute_standard_error(rng.normal(size=100)) for _ in range(200)]
    assert 0.1 < np.mean(errors) < 0.12


def test_evaluate_covers_every_scenario_once(tmp_path):
    env_class, _ = make_counter_env(1)
    result = train_tiny(tmp_path / "run", env=env_class)
    evaluate(result, 365, out=tmp_path / "evaluation")
    scores = read_csv(tmp_path / "evaluation" / "episodes.csv")["score"]
    assert sorted(scores) == list(range(365))


def test_final_score_does_not_repeat_earlier_scenarios(tmp_path):
    env_class, _ = make_counter_env(10)
    summary = train_tiny(tmp_path, env=env_class).summary
    eval_scores = read_csv(tmp_path / "diagnostics.csv")["eval_score"].tolist()
    scores = [summary["random_score"], summary["idle_score"], *eval_scores, summary["policy_score"]]
    assert (np.diff(scores) >= 10 * 4).all()  # Each mean is at least 4 scenarios later.


def test_final_score_covers_all_scenarios_if_env_is_not_reproducible():
    env_class, _ = make_counter_env(1)
    config = make_config(env=env_class, steps=500, workers=0)
    policy = {"a0_w0": np.zeros((1, 1)), "a0_b0": np.zeros(1)}
    with open_env(config, 1) as env:
        env.is_reproducible = False
        result = Evaluator(config, env).evaluate_saved_policy(policy, 500)
    assert result["episodes"] == 400 and result["score"] == pytest.approx(182, rel=0.1)


@pytest.mark.parametrize("episode_length", [40, 200])
def test_short_run_takes_at_most_twice_its_steps(tmp_path, episode_length):
    env_class, step_log = make_counter_env(episode_length, scenario_count=1)
    result = train(Config(env=env_class, steps=3000, hidden=(8, 8), workers=0), tmp_path)
    assert 3000 < len(step_log) <= 6000
    step_log.clear()
    evaluate(result, 2)
    assert len(step_log) < 3 * episode_length  # The baselines are not measured again.


def test_success_rate_is_reported_and_zero_is_a_warning(tmp_path):
    env_class, _ = make_counter_env(2, lambda index: {"is_success": index % 4 == 0})
    result = train_tiny(tmp_path / "some", env=env_class)
    assert result.summary["policy_success_rate"] == evaluate(result, 8)["success_rate"] == 0.25
    env_class, _ = make_counter_env(2, lambda _: {"is_success": False})
    assert "success rate is 0" in train_tiny(tmp_path / "none", env=env_class).summary["warning"]


def test_monitor_reports_recent_metrics_and_restores_its_state():
    env = TennisEnv(2)
    monitor = EpisodeMonitor(env)
    assert np.isnan(monitor.get_recent_metrics()["train_score"])
    step = env.allocate_step(2)._replace(active=np.ones((2, 2), bool), done=np.array([True, False]))
    for index in range(150):
        reward = np.array([[index, 0.0], [1, 2]])
        monitor.record_step(step._replace(reward=reward, success=np.array([index % 2, 0])), 0, 0)
    expected = {"train_score": 99.5, "train_length": 1}
    assert monitor.get_recent_metrics() == expected | {"train_success_rate": 0.5}
    assert set(monitor.state_dict()) == {"running", "log.values"}
    restored = EpisodeMonitor(env)
    restored.load_state_dict(monitor.state_dict())
    assert restored.get_recent_metrics() == expected
    assert restored.current_totals.tolist() == [[0, 0, 0, 0], [150, 300, 150, 300]]


def test_rollout_takes_equal_episode_counts_from_fast_and_slow_environments():
    env = TennisEnv(2)
    step = env.allocate_step(2)._replace(active=np.ones((2, 2), bool))
    steps = (step._replace(done=np.array([True, index % 5 == 0])) for index in range(1, 99))
    env.step = lambda _: next(steps)
    table = collect_episodes(generate_episodes(lambda obs: obs, env, 0), env, 6)
    assert table["length"].tolist() == [1, 5] * 3


def test_evaluation_finishes_episodes_longer_than_its_budget(tmp_path):
    summary = train_tiny(tmp_path, env=ConstantRewardEnv, env_args={"length": 1100}).summary
    assert set(read_csv(tmp_path / "diagnostics.csv")["eval_score"]) == {1100}
    assert (summary["policy_score"], summary["cut_at"]) == (1100, None)


def test_truncation_at_max_episode_steps_is_reported(tmp_path, monkeypatch, capsys):
    for module in ("envs.adapters.sync_env", "evaluation.metrics"):
        monkeypatch.setattr(f"maddpg_np.{module}.MAX_EPISODE_STEPS", 50)
    result = train_tiny(tmp_path, env=ConstantRewardEnv, env_args={"length": -1}, workers=0)
    assert set(result.episodes["length"]) == {50} and result.summary["cut_at"] == 50
    assert "truncated at 50 steps" in capsys.readouterr().out


def test_agent_named_a_se_does_not_collide_with_a_standard_error(tmp_path, capsys):
    class UnevenBoundsEnv(ToyEnv):
        def action_space(self, agent):
            return Box(0.3, 0.3 + (agent != "a"), (1,))

    summary = train_tiny(tmp_path, env=UnevenBoundsEnv, env_args={"names": ["a", "a_se"]}).summary
    assert summary["policy_return_a"] == pytest.approx(0, abs=1e-9)
    assert summary["policy_return_a_se"] < -1e-6 <= summary["policy_se_return_a"]
    assert f"a_se {summary['policy_return_a_se']:.2f}" in capsys.readouterr().out
