"""Parsing, validation, resolution and storage of settings."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from conftest import TINY_SETTINGS, TOY_ENVS, assert_runs_equal, to_argv

from maddpg_np import Config, MaddpgError, compare, evaluate, load_config, resume, train, watch
from maddpg_np.arguments import parse_arguments
from maddpg_np.cli import run_command
from maddpg_np.storage.config_file import read_settings, write_config
from maddpg_np.training.train import create_run
from maddpg_np.values import AUTO, find_changed_keys, format_config_diff


def resolve(config):
    with create_run(config) as run:
        return run.config


def edit_config_file(run_directory, **changes):
    path = run_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def run_directory(tmp_path):
    return train(Config(**TINY_SETTINGS, gamma=0.9, seed=4), tmp_path / "run").folder


def test_config_keeps_unspecified_settings_auto_until_resolved():
    user_config = replace(Config(gamma=0.5), preset="textbook", tau=0.04)
    expected = Config(gamma=0.5, preset="textbook", tau=0.04)
    assert user_config == Config(**asdict(user_config)) == expected
    config = resolve(user_config)
    assert (user_config.n_step, config.n_step, config.gamma, config.tau) == (AUTO, 1, 0.5, 0.04)
    assert {name for name, value in config.settings().items() if value == AUTO} <= {"workers"}


@pytest.mark.parametrize("env", ["tennis", TOY_ENVS])
@pytest.mark.parametrize(
    ("name", "values"), [("courts", (2, 8)), ("target", (None, 2.6)), ("gamma", (0.5, 0.99))]
)
def test_changing_one_setting_changes_no_other(env, name, values):
    first, second = (resolve(Config(env=env, **{name: value})).settings() for value in values)
    assert find_changed_keys(first, second) == [name]


def test_training_prints_agents_and_resolved_settings(tmp_path, capsys):
    env_args = {"length": 25, "action_key": "discrete"}
    train(Config(**TINY_SETTINGS, env=TOY_ENVS, env_args=env_args, gamma=0.9), tmp_path)
    output = capsys.readouterr().out
    assert "b: 1 observations and 3 choices" in output
    for text in ("discount is 0.9", "10 steps", "--hidden 12 10", "1,600 steps"):
        assert text in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 1.5}, "--steps must be an integer from 1 to"),
        ({"seed": True}, "--seed must be an integer"),
        ({"seed": "auto"}, "--seed must be an integer"),
        ({"gamma": float("nan")}, "--gamma must be a number from 0 to 1, not nan"),
        ({"gamma": None}, "--gamma must be a number"),
        ({"gamma": np.zeros(2)}, "--gamma must be a number"),
        ({"action_scale": 0}, "--action-scale must be a number"),
        ({"share": 1}, "--share must be true or false"),
        ({"variant": "td3"}, "--variant must be one of ddpg, maddpg, improved"),
        ({"hidden": 64}, "--hidden must be two to eight positive integers"),
        ({"actor_hidden": (64, 0)}, "--actor-hidden must be two to eight positive integers"),
        ({"init": 3}, "--init must be the path of a directory"),
        ({"env": "CartPole-v1"}, "--env must be tennis, gymnasium:ID"),
        ({"env_args": {"map": np.zeros(3)}}, "--env-arg must be a dict"),
        ({"env_args": {1: 2}}, "--env-arg must be a dict"),
    ],
)
def test_invalid_value_error_names_flag_and_expected_type(settings, message):
    with pytest.raises(MaddpgError, match=message):
        Config(**settings)


def test_numpy_scalars_become_builtin_types():
    config = Config(seed=np.int64(3), hidden=[np.int64(4), 5.0], env_args={"n": [np.int64(3)]})
    assert repr((config.seed, config.hidden, config.env_args)) == "(3, (4, 5), {'n': [3]})"


def test_comparison_ignores_workers_and_order_of_env_args():
    saved = Config(workers=2, env_args={"a": 1, "b": {"x": 1, "y": 2}}).settings()
    reordered = Config(env_args={"b": {"y": 2, "x": 1}, "a": 1}).settings()
    assert format_config_diff(saved, reordered) == ""
    assert find_changed_keys(saved, Config(env_args={"a": 1}).settings()) == ["env_args"]
    assert format_config_diff(saved, saved | {"seed": 1}) == "--seed was 0, not 1"


def test_resume_accepts_subset_of_env_args(tmp_path):
    env_args = {"length": 5, "names": ["x", "y"]}
    train(Config(**TINY_SETTINGS, env=TOY_ENVS, env_args=env_args), tmp_path)
    assert resume(tmp_path, steps=2000, env_args={"length": 5}).summary["steps"] >= 2000
    assert load_config(tmp_path).env_args == env_args


def test_init_without_env_uses_env_of_that_run(tmp_path):
    source = train(Config(**TINY_SETTINGS, env=TOY_ENVS, env_args={"length": 5}), tmp_path / "a")
    result = train(Config(**TINY_SETTINGS, init=source), tmp_path / "b")
    config = load_config(result, seed=1)
    assert (config.env, config.env_args) == (TOY_ENVS, {"length": 5})
    assert resolve(Config(init=source, env_args={"length": 6})).env_args == {"length": 6}
    assert Config().env == Config(init=source, env="tennis").env == "tennis"


@pytest.mark.parametrize(
    "value", [{1: (2, 3)}, (1, 2), {"python literal": "1"}, {3}, b"x", "é", [1, {"a": None}]]
)
def test_env_arg_round_trips_through_config_file(tmp_path, value):
    config = Config(env=TOY_ENVS, env_args={"label": value})
    write_config(tmp_path / "config.json", config, config)
    assert repr(read_settings(tmp_path / "config.json")["env_args"]) == repr({"label": value})


def test_config_flag_reproduces_run_and_other_flags_override_it(tmp_path, run_directory):
    config_file = run_directory / "config.json"
    run_command(*parse_arguments(to_argv(config=config_file, out=tmp_path / "same")))
    assert_runs_equal(run_directory, tmp_path / "same")
    argv = to_argv(config=config_file, seed=5, episodes=60, out=tmp_path / "other")
    run_command(*parse_arguments(argv))
    stored = json.loads((tmp_path / "other" / "config.json").read_text())
    assert [stored[name] for name in ("seed", "gamma", "steps", "episodes")] == [5, 0.9, None, 60]


def test_load_config_with_changes_resolves_auto_settings_again(run_directory):
    resume(run_directory, steps=2000)
    stored, defaults = load_config(run_directory), resolve(Config())
    assert (stored.variant, stored.actor_lr) == ("improved", defaults.actor_lr)
    fine_tuning = resolve(load_config(run_directory, init=run_directory))
    assert (fine_tuning.actor_lr, fine_tuning.gamma) == (1e-4, 0.9)
    other_env = resolve(load_config(run_directory, env=TOY_ENVS))
    assert (other_env.variant, other_env.gamma) == ("maddpg", 0.9)


def test_edited_auto_value_counts_as_user_specified(run_directory):
    edit_config_file(run_directory, tau=0.5)
    assert load_config(run_directory, seed=1).tau == 0.5


def test_run_with_unknown_setting_can_be_evaluated_but_not_trained(tmp_path, run_directory):
    other = train(load_config(run_directory), tmp_path / "other").folder
    edit_config_file(run_directory, huber=1.0)
    assert evaluate(run_directory, 2)["episodes"] == 2
    assert watch(run_directory, tmp_path / "a.gif", 0.1).exists()
    study = compare([run_directory, other], out=tmp_path / "report")
    assert set(study.summaries) == {"huber=1.0", "huber=none"}
    with pytest.raises(MaddpgError, match="'huber' is not a setting"):
        load_config(run_directory)


def test_handwritten_config_file_accepts_command_line_spellings(tmp_path):
    stored = {"batch-size": 64, "target": "none", "steps": "20k", "share": "False", "init": "../a"}
    (tmp_path / "mine.json").write_text(json.dumps(stored), "utf-8-sig")
    expected = Config(batch_size=64, target=None, steps=20_000, share=False, init=tmp_path / "../a")
    assert load_config(tmp_path / "mine.json") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"seed": 1,\n}', r"line \d column \d+.*no comma before a closing bracket"),
        ('{"target": Infinity}', "--target must be a number .* not inf"),
        ('{"seed": 1, "seed": 2}', "'seed' twice"),
        ('{"n-step": 1, "n_step": 2}', "n_step is given twice"),
        ('{"sead": 1}', "'sead' is not a setting"),
        ("[1]", "of the wrong type"),
    ],
)
def test_invalid_config_file_error_names_file_and_cause(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(MaddpgError, match=rf"config\.json.*{cause}"):
        load_config(tmp_path)


@pytest.mark.parametrize("name", ["variant", "env", "env_args", "unknown"])
def test_error_message_omits_oversized_value(tmp_path, name):
    value = {"a": {"python literal": "[" + "1," * 3_000_000 + "]"}}
    (tmp_path / "config.json").write_text(json.dumps({name: value}))
    with pytest.raises(MaddpgError, match="more than 100,000 characters") as error:
        read_settings(tmp_path / "config.json")
    assert len(str(error.value)) < 300


def test_html_representation_escapes_values():
    table = Config(env=TOY_ENVS, env_args={"label": "<b>"})._repr_html_()
    assert table.count("<tr>") == len(Config().settings())
    assert "<b>" not in table
