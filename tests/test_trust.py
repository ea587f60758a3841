"""A run directory never executes code that the user has not named."""

import json
import shlex
import shutil

import pytest
from conftest import ROOT, TINY_SETTINGS, TOY_ENVS, get_error_line, posix_only, run_cli, to_argv

from maddpg_np import Config, MaddpgError, compare, evaluate, resume, train
from maddpg_np.arguments import parse_arguments
from maddpg_np.cli import run_command
from maddpg_np.storage.run_directory import RUN_FILES

MARKER_CODE = "from pathlib import Path\nPath(__file__).with_name('ran').touch()\n"


def make_user_env(data_directory):
    return {"XDG_DATA_HOME": str(data_directory)}


@pytest.fixture(scope="module")
def untrusted(tmp_path_factory):
    """Another user's environment and run. Executing the environment creates the file "ran"."""
    directory = tmp_path_factory.mktemp("untrusted")
    (directory / "theirs.py").write_text((ROOT / "tests" / "toy_envs.py").read_text() + MARKER_CODE)
    (directory / "player.x86_64").write_text(f"#!/bin/sh\ntouch {directory}/ran\n")
    (directory / "player.x86_64").chmod(0o755)
    argv = to_argv(**TINY_SETTINGS, env="pettingzoo:theirs.py", courts=4, out="run")
    result = run_cli(
        *argv, "--env-arg", "length=5", cwd=directory, env=make_user_env(directory / "them")
    )
    assert result.returncode == 0, result.stderr
    (directory / "ran").unlink()
    return directory


@pytest.mark.parametrize(
    ("command_line", "env"),
    [
        ("evaluate run", "pettingzoo:theirs.py"),
        ("watch run", "pettingzoo:theirs"),
        ("evaluate run", "gymnasium:theirs:Theirs-v0"),
        ("resume run", "unity:player.x86_64"),
        ("--config run/config.json", "pettingzoo:theirs"),
        ("--init run", "pettingzoo:theirs.py"),
        ("compare --init run", "pettingzoo:theirs.py"),
        ("compare --config run/config.json", "pettingzoo:theirs.py"),
    ],
)
def test_untrusted_run_executes_no_code(tmp_path, monkeypatch, untrusted, command_line, env):
    directory = shutil.copytree(untrusted, tmp_path / "received")
    file = directory / "run" / "config.json"
    changes = {"env": env.replace(":", ":../", 1), "env_args": {}, "courts": 1}  # relative to file
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    monkeypatch.chdir(directory)
    with pytest.raises(MaddpgError, match=f"add: --env {env.partition(':')[0]}:") as error:
        run_command(*parse_arguments(command_line.split()))
    assert str(directory) in str(error.value)
    assert not (directory / "ran").exists() and not (untrusted / "ran").exists()


def test_passing_env_once_adds_it_to_allowlist(tmp_path, untrusted):
    user_env = make_user_env(tmp_path)
    flags = get_error_line(run_cli("evaluate", untrusted / "run", env=user_env)).partition("add: ")[
        2
    ]
    allowed = run_cli("evaluate", untrusted / "run", *shlex.split(flags), env=user_env)
    (untrusted / "ran").unlink()
    assert allowed.returncode == 0
    for user in (user_env, make_user_env(untrusted / "them")):  # Training allowlisted it.
        assert run_cli("evaluate", untrusted / "run", env=user).stdout == allowed.stdout
    (untrusted / "ran").unlink()


def test_moved_env_keeps_env_args_of_run(tmp_path, untrusted, capsys):
    moved = shutil.copytree(untrusted, tmp_path / "moved")
    env = f"pettingzoo:{moved / 'theirs.py'}"
    assert evaluate(moved / "run", 2, env)["length"] == 5
    assert set(resume(moved / "run", steps=2000, env=env).episodes["length"]) == {5}
    assert json.loads((moved / "run" / "config.json").read_text())["env"] == env
    with pytest.raises(MaddpgError, match="--env is another environment than"):
        resume(moved / "run", env=TOY_ENVS)
    assert evaluate(moved / "run", 2, f"pettingzoo:{ROOT / 'tests' / 'toy_envs.py'}")["length"] == 3
    assert "ignoring env_args {'length': 5}" in capsys.readouterr().err


def test_env_class_is_remembered_only_within_process(tmp_path):
    from toy_envs import ToyEnv

    result = train(Config(**TINY_SETTINGS, env=ToyEnv, env_args={"length": 4}, courts=4), tmp_path)
    same_name = type("ToyEnv", (ToyEnv,), {"is_terminated": lambda *_: True})
    train(Config(**TINY_SETTINGS, env=same_name, courts=4), tmp_path / "same_name")
    assert evaluate(result, 2)["length"] == 4
    assert "a function or class from Python" in get_error_line(run_cli("evaluate", tmp_path))
    assert evaluate(result, 2, f"pettingzoo:{ROOT / 'tests' / 'toy_envs.py'}:ToyEnv")["length"] == 4


@pytest.mark.parametrize("value", ["theirs:Task-v0", ["theirs"], {"theirs": 1}])
@pytest.mark.parametrize("command", ["evaluate", "resume", "train --config", "watch"])
def test_string_env_arg_requires_trust(tmp_path, monkeypatch, value, command):
    monkeypatch.chdir(tmp_path)
    file = train(Config(**TINY_SETTINGS, env=TOY_ENVS, courts=4), "run").folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"env_args": {"name": value}}))
    for env_flags in ([], ["--env", TOY_ENVS]):
        with pytest.raises(MaddpgError, match=r"add: --env-arg .*name=.*theirs"):
            run_command(*parse_arguments([*command.split(), "run", *env_flags]))


def test_suggested_flags_allow_env_arg(tmp_path):
    argv = to_argv(**TINY_SETTINGS, env=TOY_ENVS, courts=4, out=tmp_path / "run")
    trained = run_cli(*argv, "--env-arg", "names=['x', 'y']", env=make_user_env(tmp_path / "them"))
    assert trained.returncode == 0
    user_env = make_user_env(tmp_path / "us")
    flags = get_error_line(run_cli("resume", tmp_path / "run", env=user_env)).partition("add: ")[2]
    assert run_cli("resume", tmp_path / "run", *shlex.split(flags), env=user_env).returncode == 0
    assert "return_y" in run_cli("evaluate", tmp_path / "run", env=user_env).stdout


@posix_only
def test_resume_does_not_write_through_symlinks(tmp_path):
    directory = train(Config(**TINY_SETTINGS), tmp_path / "run").folder
    outside = shutil.copytree(directory, tmp_path / "outside")
    before = {file: file.read_bytes() for file in outside.iterdir()}
    for name in RUN_FILES:
        (directory / name).unlink()
        for link in (name, f"{name}.partial"):
            (directory / link).symlink_to(outside / name)
    resume(directory, steps=2400)
    (directory / ".lock").unlink(missing_ok=True)
    (directory / ".lock").symlink_to(outside / "config.json")
    with pytest.raises(MaddpgError, match="lock is a link"):
        resume(directory)
    assert {file: file.read_bytes() for file in outside.iterdir()} == before


@posix_only
def test_study_rejects_symlinked_run_directory(tmp_path):
    arms = {"a": Config(**TINY_SETTINGS)}
    study = compare(arms, 1, tmp_path / "study").folder
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "policy.npz").write_text("mine")
    (study / "a-seed1").symlink_to(tmp_path / "mine")
    with pytest.raises(MaddpgError, match="a-seed1 is a link"):
        compare(arms, 2, study)
    assert [file.read_text() for file in (tmp_path / "mine").iterdir()] == ["mine"]
