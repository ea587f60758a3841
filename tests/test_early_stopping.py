"""Early stopping with `--target`, also in runs of format 4, which paused at their target."""

import json
import shutil

import numpy as np
import pytest
from conftest import ROOT, TINY_SETTINGS, TOY_ENVS, assert_runs_equal

from maddpg_np import Config, resume, train
from maddpg_np.evaluation.evaluator import Evaluator
from maddpg_np.storage.files import read_arrays
from maddpg_np.storage.tables import read_csv

UNLIMITED_SETTINGS = TINY_SETTINGS | {"steps": None, "env": TOY_ENVS, "courts": 4}
EASY_SETTINGS = UNLIMITED_SETTINGS | {"target": -0.05, "update_every": 2, "eval_every": 100}


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    return train(Config(**EASY_SETTINGS, max_steps=20_000), tmp_path_factory.mktemp("stopped"))


@pytest.fixture
def paused_run(tmp_path):
    """A finished Tennis run of 0.4.0, which paused at step 200 and held its target until 2,188."""
    return shutil.copytree(ROOT / "tests" / "data" / "format4-paused", tmp_path / "paused")


def test_target_stops_training_and_its_policy_is_saved(stopped_run):
    summary = stopped_run.summary
    assert summary["ending"] == "target"
    assert summary["policy_step"] == summary["steps"] < 20_000
    assert summary["policy_score"] >= -0.05
    assert "pauses" not in summary


@pytest.mark.parametrize("steps", [1600, 1200])  # At 1200, the last evaluation reaches the target.
def test_target_needs_confirmation_and_also_applies_with_steps(tmp_path, monkeypatch, steps):
    periodic_scores, confirmed_scores = iter([1, 9, 5]), iter([2, 6])
    evaluate_trainer = Evaluator.evaluate_trainer

    def evaluate_with_scripted_score(evaluator, trainer):
        policy, result = evaluate_trainer(evaluator, trainer)
        return policy, result | {"score": next(periodic_scores)}

    monkeypatch.setattr(Evaluator, "evaluate_trainer", evaluate_with_scripted_score)
    monkeypatch.setattr(Evaluator, "confirm", lambda *_: {"score": next(confirmed_scores)})
    config = Config(**UNLIMITED_SETTINGS | {"steps": steps, "target": 5, "eval_every": 400})
    summary = train(config, tmp_path).summary
    assert (summary["ending"], summary["steps"], summary["policy_step"]) == ("target", 1200, 1200)
    assert read_csv(tmp_path / "diagnostics.csv")["eval_score"].tolist() == [1, 9, 5]


def test_unreached_target_ends_at_max_steps_with_a_message(tmp_path, capsys):
    summary = train(Config(**UNLIMITED_SETTINGS | {"target": 1}, max_steps=1000), tmp_path).summary
    assert (summary["ending"], summary["steps"]) == ("cap", 1000)
    assert "reached its limit before the target, 1." in capsys.readouterr().out


@pytest.mark.parametrize("method", ["confirm", "evaluate_saved_policy"])
def test_resume_is_exact_after_interrupt_at_the_target(tmp_path, monkeypatch, stopped_run, method):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluator, method, interrupt)
        train(Config(**EASY_SETTINGS, max_steps=20_000), tmp_path)
    assert resume(tmp_path).summary["ending"] == "target"
    assert_runs_equal(tmp_path, stopped_run.folder)


def test_extension_removes_a_reached_target(tmp_path, stopped_run):
    run_directory = shutil.copytree(stopped_run.folder, tmp_path / "run")
    total = stopped_run.summary["steps"] + 400
    resume(run_directory, steps=total, callback=lambda _: True)
    summary = resume(run_directory).summary
    assert (summary["ending"], summary["steps"], summary["target"]) == ("length", total, None)
    assert summary["updates"] == stopped_run.summary["updates"] + 200


def test_init_that_meets_the_target_stops_at_step_0(tmp_path, stopped_run):
    summary = train(Config(**EASY_SETTINGS, init=stopped_run), tmp_path).summary
    assert (summary["ending"], summary["steps"], summary["policy_step"]) == ("target", 0, 0)


def test_finished_paused_run_stays_finished_and_keeps_its_policy(paused_run, capsys):
    old_summary = json.loads((paused_run / "summary.json").read_text())
    old_policy = (paused_run / "policy.npz").read_bytes()
    summary = resume(paused_run).summary
    for key in ("ending", "steps", "updates", "episodes", "policy_step"):
        assert summary[key] == old_summary[key]
    assert (paused_run / "policy.npz").read_bytes() == old_policy
    assert capsys.readouterr().err == ""


def test_extended_paused_run_learns(paused_run):
    summary = resume(paused_run, steps=3000).summary
    assert (summary["ending"], summary["steps"]) == ("length", 3000)
    assert summary["updates"] == pytest.approx((3000 - 2188) / 16, abs=2)


def test_run_interrupted_in_a_pause_learns_until_its_target_is_confirmed(paused_run):
    arrays = read_arrays(paused_run / "checkpoint.npz")
    assert arrays["mastery.paused"]
    np.savez(paused_run / "checkpoint.npz", **arrays | {"mastery.played": 50})
    summary = resume(paused_run).summary
    assert (summary["ending"], summary["steps"]) == ("target", 5000)
    assert summary["updates"] > 100


def test_default_run_learns_tennis_and_serves_as_init(tmp_path, capsys):
    result = train(Config(), tmp_path / "run")
    summary, output = result.summary, capsys.readouterr().out
    assert (summary["ending"], summary["target"]) == ("cap", None)
    assert summary["best_rally_score"] >= 4.4
    assert summary["policy_score"] > 2.2
    assert f"Solved at episode {summary['solved_episode']}, in the simulator" in output
    assert f"from step {summary['policy_step']:,}" in output
    assert sum(path.stat().st_size for path in result.folder.iterdir()) < 30e6

    fine_tuned = train(Config(init=result, steps=6000), tmp_path / "fine-tuned")
    assert fine_tuned.summary["policy_score"] > 2
    assert read_csv(fine_tuned.folder / "diagnostics.csv")["steps"][0] == 0
    assert resume(result, steps=summary["steps"] + 30_000).summary["updates"] > summary["updates"]
