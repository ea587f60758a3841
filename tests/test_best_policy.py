"""Selection of the saved policy, through kills, extensions, locked files and competition."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from conftest import SHARED, TINY_SETTINGS, TOY_ENVS, assert_runs_equal, needs_shared
from numpy.testing import assert_array_equal

from maddpg_np import Config, resume, train
from maddpg_np.envs.base import VectorEnv
from maddpg_np.evaluation.evaluator import Evaluator
from maddpg_np.storage.files import read_arrays
from maddpg_np.training.best_policy import BestPolicyWriter, returns_conflict
from maddpg_np.training.callbacks import StopTrainingCallback

SETTINGS = TINY_SETTINGS | {"env": TOY_ENVS, "courts": 4, "eval_every": 400}


class SimulatedKill(BaseException):
    """Raised outside an interruptible call, so that no checkpoint is saved."""


def kill_after(step_count, patch):
    calls, on_step = count(), StopTrainingCallback.on_step

    def on_step_or_kill(callback, step):
        if next(calls) == step_count:
            raise SimulatedKill
        return on_step(callback, step)

    patch.setattr(StopTrainingCallback, "on_step", on_step_or_kill)


def script_scores(monkeypatch, scores):
    """Replace the periodic evaluations' scores. Return the list that collects their policies."""
    policies, evaluate_trainer = [], Evaluator.evaluate_trainer

    def evaluate_with_scripted_score(evaluator, trainer):
        policy, result = evaluate_trainer(evaluator, trainer)
        policies.append(policy)
        return policy, result | {"score": scores[len(policies) - 1]}

    monkeypatch.setattr(Evaluator, "evaluate_trainer", evaluate_with_scripted_score)
    return policies


@pytest.mark.parametrize(
    ("is_competitive", "index", "message"),
    [(False, 2, "so the best policy was saved"), (True, 3, "newest evaluated policy was saved")],
)
def test_saved_policy_is_the_best_or_in_a_competition_the_newest(
    tmp_path, monkeypatch, capsys, is_competitive, index, message
):
    monkeypatch.setattr(VectorEnv, "is_competitive", is_competitive)
    policies = script_scores(monkeypatch, [3, 1, 3, 0])
    summary = train(Config(**SETTINGS), tmp_path).summary
    assert summary["policy_step"] == 400 * (index + 1)
    assert (summary["competitive"], summary["interests_differ"]) == (is_competitive, True)
    assert summary["policy_score"] < 0  # From a new evaluation; no reward is positive.
    assert_array_equal(read_arrays(tmp_path / "policy.npz")["a0_w0"], policies[index]["a0_w0"])
    assert message in capsys.readouterr().out


RETURN_GENERATORS = {  # From independent noise (episodes, 3) and a learning curve (episodes, 1).
    "zero sum": (True, lambda noise, _: noise - noise.mean(axis=1, keepdims=True)),
    "unequal stakes": (True, lambda noise, trend: (noise[:, :1] + trend) * [1, -3]),
    "two teams": (True, lambda noise, _: np.sign(noise[:, :1]) * [1, 1, -1, -1]),
    "sparse captures": (True, lambda noise, _: (noise[:, :1] > 1) * [9, 9, -9] + noise * [0, 0, 4]),
    "independent": (False, lambda noise, trend: noise + trend),
    "opposite trends": (False, lambda noise, trend: noise + trend * [1, -1, 0]),
    "shared reward": (False, lambda noise, _: noise[:, :1] + noise / 4),
    "rare penalties": (False, lambda noise, _: -1000.0 * (noise > 2.3)),
    "constant partner": (False, lambda noise, _: noise * [1, 0, 0] + 0.1),
    "single agent": (False, lambda noise, _: noise[:, :1]),
    "no episodes": (False, lambda noise, _: noise[:0]),
}


@pytest.mark.parametrize("name", RETURN_GENERATORS)
def test_returns_conflict(name):
    expected, generate_returns = RETURN_GENERATORS[name]
    trend = np.linspace(0, 20, 400)[:, None]
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=(400, 3))
        assert returns_conflict(generate_returns(noise, trend)) == expected


@needs_shared
@pytest.mark.parametrize(
    ("case", "expected"), [("Rivals", True), ("ZeroSum", True), ("Copy", False)]
)
def test_competition_is_detected_from_training_episodes(tmp_path, case, expected):
    env = {"env": f"pettingzoo:{SHARED / 'tasks.py'}", "env_args": {"case": case}}
    assert train(Config(**SETTINGS | env), tmp_path).summary["competitive"] == expected


@needs_shared
def test_fine_tuning_independent_agents_keeps_a_better_initial_policy(tmp_path, monkeypatch):
    settings = SETTINGS | {"env": f"pettingzoo:{SHARED / 'gym_cases.py'}:TwoCartPoles"}
    source = train(Config(**settings), tmp_path / "source")
    script_scores(monkeypatch, [200, 15, 15, 15, 15])
    summary = train(Config(**settings, init=source), tmp_path / "run").summary
    assert summary["interests_differ"] and not summary["competitive"]
    assert summary["policy_step"] == 0


@pytest.mark.parametrize("seed", range(4))
def test_best_policy_survives_random_kills_and_extensions(tmp_path, monkeypatch, seed):
    rng, candidates, save_if_best = np.random.default_rng(seed), [], BestPolicyWriter.save_if_best

    def record_candidate(writer, policy, score):
        candidates.append((score, writer.run.trainer.steps, "a0_draws" in policy))
        save_if_best(writer, policy, score)

    def run_until_killed(function, *args, **options):
        with monkeypatch.context() as patch, suppress(SimulatedKill):
            kill_after(rng.integers(30, 150), patch)
            function(*args, **options)
        saved = read_arrays(tmp_path / "policy.npz")
        assert (saved["eval_score"], saved["step"]) == max(candidates)[:2]
        assert (saved["eval_score"], saved["step"], "a0_draws" in saved) in candidates

    monkeypatch.setattr(BestPolicyWriter, "save_if_best", record_candidate)
    env_args = {"names": ["a"], "action_key": ["unit", "discrete"][seed % 2]}
    settings = SETTINGS | {"steps": 600, "courts": 12, "eval_every": 150, "update_every": 4}
    run_until_killed(train, Config(**settings, env_args=env_args), tmp_path)
    for total in range(1200, 3000, 600):
        run_until_killed(resume, tmp_path, steps=total)
    assert len(set(candidates)) > 3


def test_kill_soon_after_extension_changes_nothing(tmp_path, monkeypatch):
    config = Config(**SETTINGS | {"target": -100, "eval_every": "auto"})
    expected, killed = (train(config, tmp_path / name).folder for name in ("expected", "killed"))
    resume(expected, steps=1200)
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        kill_after(3, patch)
        resume(killed, steps=1200)
    assert_runs_equal(resume(killed).folder, expected)


@pytest.fixture
def locked_names(monkeypatch):
    """Names of files that cannot be replaced, as on Windows while another process has them open."""
    names = set()

    def replace_unless_locked(path, destination):
        if path.exists() and destination.name in names:
            raise PermissionError(13, "Access is denied")
        os.replace(path, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    return names


def test_locked_policy_and_checkpoint_are_written_later(tmp_path, monkeypatch, locked_names):
    saved_steps = []

    def lock_until_step_1200(row):
        saved_steps.append(read_arrays(tmp_path / "policy.npz")["step"])
        locked_names.clear()
        locked_names.update(["policy.npz", "checkpoint.npz"] if row["steps"] < 1200 else [])

    script_scores(monkeypatch, [1, 3, 2, 0])
    monkeypatch.setattr("maddpg_np.training.callbacks.CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("maddpg_np.training.callbacks.MAX_CHECKPOINT_TIME_FRACTION", 0.5)
    train(Config(**SETTINGS), tmp_path, callback=lock_until_step_1200)
    assert saved_steps == [400, 400, 400, 800]
    assert not list(tmp_path.glob("*pending*"))


def test_policy_that_is_locked_to_the_end_is_kept(tmp_path, monkeypatch, capsys, locked_names):
    script_scores(monkeypatch, [1, 3, 2, 0])
    train(Config(**SETTINGS), tmp_path, callback=lambda _: locked_names.add("policy.npz"))
    assert "policy-pending.npz" in capsys.readouterr().out
    locked_names.clear()
    assert resume(tmp_path).summary["policy_step"] == 800
    assert read_arrays(tmp_path / "policy.npz")["step"] == 800
