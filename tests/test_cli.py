"""Argument parsing and console output of the command line."""

import os
import subprocess

import pytest
from conftest import TINY_SETTINGS, get_error_line, make_patched_cli, run_cli

import maddpg_np
from maddpg_np import Config, MaddpgError, train
from maddpg_np.arguments import parse_arguments
from maddpg_np.cli import format_scores, make_arms, run_command
from maddpg_np.config import SETTINGS
from maddpg_np.errors import quote_command
from maddpg_np.values import to_flag_name


def test_train_is_default_command():
    assert parse_arguments([]) == ("train", {})
    assert parse_arguments(["--seed", "1"]) == ("train", {"seed": 1})


def test_help_lists_commands_and_main_settings_first(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["--help"])
    main, more = " ".join(capsys.readouterr().out.split()).split("more settings")
    assert "export" in main
    assert sum(f"{to_flag_name(name)} " in main for name in SETTINGS) == 12
    assert "[auto; textbook: 0.99]" in main.partition("--gamma")[2]
    assert "--courts N number of parallel environments" in more


@pytest.mark.parametrize("command", [[], ["resume", "run"]])
@pytest.mark.parametrize(
    ("text", "expected"),
    [("1e6", 10**6), ("400k", 400_000), ("400,000", 400_000), ("1.5M", 1_500_000), ("4_000", 4000)],
)
def test_counts_accept_suffixes_and_separators(command, text, expected):
    assert parse_arguments([*command, "--steps", text])[1]["steps"] == expected


@pytest.mark.parametrize("text", ["-1e3", "-1000", "-1,000", "-1k", "-.1e4"])
def test_negative_number_is_parsed_as_value(text):
    assert parse_arguments(["--target", text])[1] == {"target": -1000}


@pytest.mark.parametrize(
    ("text", "expected"),
    [("false", False), ("True", True), ("0.5", 0.5), ("[1, 2]", [1, 2]), ("a=b c", "a=b c")],
)
def test_env_arg_values_are_parsed_as_literals(text, expected):
    assert parse_arguments(["--env-arg", f"key={text}"])[1] == {"env_args": {"key": expected}}


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("--hidden 64 1k --no-share", {"hidden": (64, 1000), "share": False}),
        ("--actor-hidden none --gamma auto", {"actor_hidden": None, "gamma": "auto"}),
        ("--env-arg a=1 --env-arg b=x", {"env_args": {"a": 1, "b": "x"}}),
        ("resume run --workers 2", {"path": "run", "workers": 2}),
    ],
)
def test_flags_are_parsed_by_value_type(command_line, expected):
    assert parse_arguments(command_line.split())[1] == expected


@pytest.mark.parametrize(
    ("command_line", "suggestion"),
    [
        ("--num-envs 4", "--courts"),
        ("--buffer-size=1M", "--replay-size"),
        ("--learning_starts 100", "--warmup-steps"),
        ("--total-timesteps 1M", "--steps"),
        ("--learning-rate 0.1", "--actor-lr or --critic-lr"),
        ("--gama 0.9", "--gamma"),
        ("compare --n-envs 4", "--courts"),
        ("resume run --total-timesteps 1M", "--steps"),
        ("evaluate run --jsn", "--json"),
    ],
)
def test_unknown_flag_is_rejected_with_suggestion(command_line, suggestion):
    with pytest.raises(MaddpgError, match=rf"unrecognized .* did you mean {suggestion}\?"):
        parse_arguments(command_line.split())


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("resume run --gamma 0.9", r"unrecognized argument --gamma for resume \(see --help\)"),
        ("evalute run", "invalid choice: 'evalute'.*evaluate"),
        ("--env-arg length", "--env-arg must be KEY=VALUE"),
        ("export run", "required: --out"),
    ],
)
def test_invalid_command_line_is_rejected(command_line, message):
    with pytest.raises(MaddpgError, match=message):
        parse_arguments(command_line.split())


def test_vary_merges_env_args_into_each_arm():
    argv = ["compare", "--vary", "env-arg.a=1,[2,3]", "--vary", "env-arg.b=x", "--vary", "tau=0.5"]
    arms = make_arms(parse_arguments(argv)[1]["vary"], {"env_args": {"c": 0}}, None)
    assert {name: config.env_args for name, config in arms.items()} == {
        "a=1 b='x' tau=0.5": {"a": 1, "b": "x", "c": 0},
        "a=[2, 3] b='x' tau=0.5": {"a": [2, 3], "b": "x", "c": 0},
    }


def test_export_command_writes_file_and_prints_path(tmp_path, capsys):
    pytest.importorskip("onnx")
    result = train(Config(**TINY_SETTINGS), tmp_path / "run", quiet=True)
    out = tmp_path / "policy.onnx"
    run_command(*parse_arguments(["export", str(result.folder), "--out", str(out), "--agent", "1"]))
    assert capsys.readouterr().out == f"Wrote {out}\n"
    assert out.read_bytes() == maddpg_np.export(result, tmp_path / "api.onnx", 1).read_bytes()


def test_format_scores_pairs_standard_errors_by_name():
    result = {
        "score_se": 0.25, "success_rate": 0.5, "score": 1.0, "cut_at": None, "episodes": 4,
        "return_a": 2.0, "return_a_se": 3.0, "se_return_a": 0.5, "return_a_se_se": None,
    }  # fmt: skip
    assert format_scores(result).splitlines() == [
        "episodes     4",
        "success_rate 0.500",
        "score        1.000 (standard error 0.250)",
        "return_a     2.000 (standard error 0.500)",
        "return_a_se  3.000",
    ]


def test_quote_command_follows_platform(monkeypatch):
    assert quote_command(["resume", "my $run"]) == "resume 'my $run'"
    monkeypatch.setattr("maddpg_np.errors.os", type("Windows", (), {"name": "nt"}))
    argv = [r".venv\Scripts\python.exe", "resume", r"runs\my run"]
    assert quote_command(argv) == r'.venv\Scripts\python.exe resume "runs\my run"'


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", "desktop.ini"])
def test_output_directory_may_contain_file_manager_metadata(tmp_path, name):
    (tmp_path / name).write_text("metadata")
    train(Config(**TINY_SETTINGS), tmp_path)
    assert (tmp_path / name).read_text() == "metadata"
    with pytest.raises(MaddpgError, match="is in use"):
        train(Config(**TINY_SETTINGS), tmp_path)


# A stub of `watch`, which returns the path that the command line then prints.
WATCH_STUB = make_patched_cli("import maddpg_np; maddpg_np.watch = lambda path, out: out")


def test_stdout_escapes_characters_outside_its_encoding():
    env = {"PYTHONIOENCODING": "ascii"}
    result = run_cli("watch", "run", "--out", "é.gif", program=WATCH_STUB, env=env)
    assert (result.returncode, result.stdout) == (0, "Wrote \\xe9.gif\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_full_stdout_gives_one_error_line(unbuffered):
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [*WATCH_STUB, "watch", "run", "--out", "a.gif"],
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert "cannot write to stdout: No space left" in get_error_line(result)
