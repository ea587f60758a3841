"""`train` and `resume`: output, signals, kills, damaged files, memory limits and invalid input."""

import json
import os
import shlex
import shutil
import signal
import sys
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from conftest import (
    TINY_SETTINGS,
    TOY_ENVS,
    assert_runs_equal,
    count_rows,
    get_error_line,
    make_patched_cli,
    posix_only,
    read_checkpoint_array,
    run_cli,
    to_argv,
    wait_until,
)
from numpy.testing import assert_allclose

from maddpg_np import Config, MaddpgError, evaluate, resume, train
from maddpg_np.arguments import parse_arguments
from maddpg_np.cli import run_command
from maddpg_np.core.environment import AgentSpec
from maddpg_np.core.maddpg import Learner
from maddpg_np.storage.checkpoint import format_agent_spec
from maddpg_np.storage.files import FORMAT_VERSION, read_arrays
from maddpg_np.storage.tables import read_csv
from maddpg_np.training.callbacks import CheckpointCallback

SETTINGS = TINY_SETTINGS | {"courts": 8}
LONG_SETTINGS = SETTINGS | {"steps": 40_000, "eval_every": 4000}
ENDLESS_SETTINGS = SETTINGS | {"steps": 10**9}
START_PLOT_WORKER = """
import loky, maddpg_np.training.plot_worker as plot_worker
plot_worker.START_DELAY_SECONDS = 0
loky.cpu_count = lambda: 2
"""


class ConstantEnv(gymnasium.Env):
    """Zero observations, a reward of 1, and successful episodes of 5 steps."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, obs_size=1):
        self.obs = np.zeros(obs_size, np.float32)
        self.observation_space = gymnasium.spaces.Box(-1, 1, self.obs.shape)

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return self.obs, {}

    def step(self, action):
        self.step_count += 1
        return self.obs, 1.0, self.step_count == 5, False, {"is_success": True}


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return train(Config(**LONG_SETTINGS), tmp_path_factory.mktemp("uninterrupted")).folder


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return train(Config(**SETTINGS), tmp_path_factory.mktemp("reference")).folder


@pytest.fixture
def finished_run(tmp_path, reference_run):
    return shutil.copytree(reference_run, tmp_path / "run")


def raise_interrupt(*_):
    raise KeyboardInterrupt


def test_train_writes_all_files_and_plots_in_a_worker(tmp_path):
    report = "import atexit; atexit.register(lambda: print('matplotlib' in sys.modules))"
    program = make_patched_cli(START_PLOT_WORKER + report)
    argv = to_argv(**SETTINGS, variant="maddpg", share=False)
    result = run_cli(*argv, program=program, cwd=tmp_path)
    [run_directory] = (tmp_path / "runs").iterdir()
    assert (result.returncode, result.stderr) == (0, "")
    *_, last_line, has_imported_matplotlib = result.stdout.splitlines()
    assert last_line.endswith(run_directory.name) and has_imported_matplotlib == "False"
    assert {path.name for path in run_directory.glob("[!.]*")} == {
        "config.json", "episodes.csv", "diagnostics.csv", "summary.json", "policy.npz",
        "checkpoint.npz", "curve.png", "critic.npz", "learners.npz", "diagnostics.png",
    }  # fmt: skip
    config = json.loads((run_directory / "config.json").read_text())
    summary = json.loads((run_directory / "summary.json").read_text())
    assert (config["variant"], config["share"], config["format"]) == ("maddpg", False, 5)
    assert summary["steps"] == 1600
    assert summary["episodes"] == count_rows(run_directory / "episodes.csv")


def test_plots_are_drawn_in_process_if_the_worker_fails(tmp_path):
    program = make_patched_cli(START_PLOT_WORKER + "plot_worker.WORKER_CODE = '1 / 0'")
    result = run_cli(*to_argv(**SETTINGS, out=tmp_path), program=program)
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "curve.png").exists()


def test_checkpoint_keys_outside_the_trainer_are_stable(reference_run):
    arrays = read_arrays(reference_run / "checkpoint.npz")
    assert {key for key in arrays if not key.startswith("trainer.")} == {
        "format", "config", "agents", "seconds", "tested_at", "target_reached",
        "episodes.running", "episodes.log.values", "tests.values", "env.courts",
    }  # fmt: skip
    assert arrays["agents"].tolist() == ["24 observations and 2 actions"] * 2


def test_stored_agent_text_is_stable():
    bounded = AgentSpec("a", 3, 1, low=(0.0,), high=(2.0,))
    masked = AgentSpec("b", 9, 5, discrete_branches=(2, 3), start=(0, 1), masked=True)
    assert format_agent_spec(bounded) == "3 observations and 1 actions between (0.0,) and (2.0,)"
    assert format_agent_spec(masked) == (
        "9 observations and 2 choices from 0 and 3 choices from 1 with a mask"
    )


@posix_only
def test_terminal_shows_progress_bar_with_estimate(tmp_path, start):
    import fcntl
    import pty
    import termios

    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, np.uint16([24, 100, 0, 0]).tobytes())
    start(*to_argv(**ENDLESS_SETTINGS, out=tmp_path), stderr=terminal)
    os.close(terminal)
    output = b""
    with suppress(OSError):  # The process has exited.
        while b"steps/s" not in output or b"left]" not in output.partition(b"steps/s")[2]:
            output += os.read(controller, 4096)
    os.close(controller)
    assert all(text in output for text in (b"episode", b"score", b"rally", b"steps/s", b"left]"))


def test_progress_is_printed_as_lines_without_a_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("maddpg_np.training.console.LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("maddpg_np.training.console.PROGRESS_LINE_INTERVAL_SECONDS", 0)
    train(Config(**SETTINGS), tmp_path)
    assert "Step 800 (50%)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bootstrap", "message"), [(True, "bootstrapped at a time"), (False, "counts as termination")]
)
def test_console_reports_time_limit_rule_length_and_success(tmp_path, capsys, bootstrap, message):
    train(Config(**SETTINGS, env=ConstantEnv, gamma=0.9, bootstrap_timeouts=bootstrap), tmp_path)
    output = capsys.readouterr().out
    assert "The discount is 0.9" in output and message in output
    assert "Mean episode length: 5.0 steps (random 5.0, no-op 5.0)" in output
    assert "Success rate: 100%" in output


@pytest.mark.parametrize("device", [os.devnull, "/dev/full"])
def test_training_survives_ascii_or_full_stdout(tmp_path, monkeypatch, device):
    if device != os.devnull and not os.path.exists(device):
        pytest.skip(f"needs {device}")
    with suppress(OSError), open(device, "w", encoding="ascii") as stdout:  # Closing may fail.
        monkeypatch.setattr(sys, "stdout", stdout)
        train(Config(**SETTINGS), tmp_path / "résumé")
    assert (tmp_path / "résumé" / "summary.json").exists()


def test_runs_in_one_process_are_equal_and_get_separate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    first, second = train(Config(**SETTINGS)), train(Config(**SETTINGS))
    assert first.folder != second.folder
    assert signal.getsignal(signal.SIGINT) is handler
    assert_runs_equal(first.folder, second.folder)
    stored_scores = read_csv(first.folder / "episodes.csv")["score"]
    assert_allclose(first.episodes["score"], stored_scores, atol=1e-12)


def test_episode_limit_is_exact_and_can_be_extended(tmp_path):
    train(Config(**SETTINGS | {"steps": None}, episodes=19), tmp_path)  # Several end in one step.
    assert count_rows(tmp_path / "episodes.csv") == 19
    resume(tmp_path, episodes=50)
    assert read_csv(tmp_path / "episodes.csv")["episode"].tolist() == list(range(1, 51))


@posix_only
def test_resume_is_exact_after_each_kind_of_signal(tmp_path, start, uninterrupted_run):
    run_directory = tmp_path / "my $run"
    process, row_count = start(*to_argv(**LONG_SETTINGS, out=run_directory)), 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        wait_until(lambda old=row_count: count_rows(run_directory / "diagnostics.csv") > old)
        process.send_signal(number)
        stdout, stderr = process.communicate(timeout=60)
        assert (process.returncode, stderr) == (128 + number, "")
        row_count = count_rows(run_directory / "diagnostics.csv")
        resume_command = shlex.split(stdout.splitlines()[-1])
        assert resume_command[-2:] == ["resume", str(run_directory)]
        if number != signal.SIGHUP:
            process = start(program=resume_command)
    assert_runs_equal(resume(run_directory).folder, uninterrupted_run)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_plots_is_raised_after_the_last_file(tmp_path, monkeypatch, number):
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda *_, **__: signal.raise_signal(number)
    )
    with pytest.raises(KeyboardInterrupt) as raised:
        train(Config(**SETTINGS), tmp_path)
    assert raised.value.signal_number == number
    assert (tmp_path / "diagnostics.png").exists() and (tmp_path / "summary.json").exists()


@posix_only
def test_kill_loses_no_row_and_leaves_no_process(tmp_path, start, uninterrupted_run):
    setup_code = START_PLOT_WORKER + "import maddpg_np.training.callbacks as c\n"
    setup_code += "c.CHECKPOINT_INTERVAL_SECONDS, c.MAX_CHECKPOINT_TIME_FRACTION = 0.02, 1"
    process = start(*to_argv(**LONG_SETTINGS, out=tmp_path), program=make_patched_cli(setup_code))
    wait_until(lambda: count_rows(tmp_path / "diagnostics.csv") >= 4)
    children = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    assert read_arrays(tmp_path / "checkpoint.npz")["trainer.steps"] > 0
    with (tmp_path / "episodes.csv").open("a") as file:
        file.write("999,1")  # A kill can truncate a row.
    assert_runs_equal(resume(tmp_path).folder, uninterrupted_run)
    [plot_worker] = children
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: plot_worker.status() == psutil.STATUS_ZOMBIE)


@posix_only
def test_sigint_interrupts_a_hung_environment(tmp_path, start):
    settings = SETTINGS | {"env": TOY_ENVS, "courts": 4, "workers": 0}
    env_args = ["--env-arg", "fault=hang", "--env-arg", "fault_step=302"]
    process = start(*to_argv(**settings, out=tmp_path / "hung"), *env_args)
    assert "hanging\n" in process.stdout
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 130
    expected = train(Config(**settings), tmp_path / "expected").folder
    assert_runs_equal(resume(tmp_path / "hung").folder, expected)


@posix_only
@pytest.mark.parametrize("is_killed", [False, True])
def test_failed_save_keeps_previous_checkpoint(finished_run, is_killed):
    checkpoint = (finished_run / "checkpoint.npz").read_bytes()
    limits = (len(checkpoint) // 2,) * 2
    setup_code = f"import resource, signal; resource.setrlimit(resource.RLIMIT_FSIZE, {limits})"
    if is_killed:
        setup_code += "; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    program = make_patched_cli(setup_code)
    result = run_cli("resume", finished_run, "--steps", 2400, program=program, cwd=finished_run)
    if is_killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "cannot write" in get_error_line(result)
        assert not list(finished_run.glob("*.partial"))
    assert (finished_run / "checkpoint.npz").read_bytes() == checkpoint
    assert resume(finished_run).summary["steps"] == 2400


def test_extended_run_keeps_learning(finished_run):
    old_weights = read_checkpoint_array(finished_run, "actor.weights")
    old_rows = (finished_run / "episodes.csv").read_text()
    assert resume(finished_run, steps=3200).summary["steps"] == 3200
    assert abs(read_checkpoint_array(finished_run, "actor.weights") - old_weights).max() > 0.01
    assert (finished_run / "episodes.csv").read_text().startswith(old_rows)


@pytest.mark.parametrize("steps", [1600, 400])  # 400 is too few to hold the saved replay buffer.
def test_extension_to_a_completed_total_is_rejected(finished_run, steps):
    with pytest.raises(MaddpgError, match="totals, and the run has done 1,600 steps"):
        resume(finished_run, steps=steps)
    assert (finished_run / "summary.json").exists()


@pytest.mark.parametrize(("eval_every", "expected_count"), [("auto", 9), (500, 18)])
def test_extension_resolves_only_an_auto_eval_interval_again(tmp_path, eval_every, expected_count):
    train(Config(**SETTINGS | {"steps": 1000, "eval_every": eval_every}), tmp_path)
    old_count = count_rows(tmp_path / "diagnostics.csv")
    resume(tmp_path, steps=10_000)
    assert count_rows(tmp_path / "diagnostics.csv") - old_count == expected_count


def test_resume_may_change_workers(tmp_path):
    config = Config(**SETTINGS | {"steps": 808, "env": TOY_ENVS, "workers": 0})
    train(config, tmp_path / "run", callback=lambda _: True)
    resume(tmp_path / "run", workers=1)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["workers"] == 1
    assert_runs_equal(tmp_path / "run", train(config, tmp_path / "expected").folder)


def test_missing_state_is_reported_and_unexpected_state_rejected(finished_run, monkeypatch, capsys):
    state_dict = Learner.state_dict
    monkeypatch.setattr(Learner, "state_dict", lambda learner: state_dict(learner) | {"count": 7})
    assert resume(finished_run, steps=2000).summary["steps"] == 2000
    assert "lacks trainer.maddpg.learners.0.count" in capsys.readouterr().err
    monkeypatch.undo()
    with pytest.raises(MaddpgError, match=r"holds .*count, which this code would lose"):
        resume(finished_run, steps=2400)


def test_running_process_locks_directory_and_its_policy_survives_a_kill(tmp_path, start):
    process = start(*to_argv(**ENDLESS_SETTINGS | {"eval_every": 3000}, out=tmp_path))
    wait_until(lambda: count_rows(tmp_path / "diagnostics.csv") >= 4)
    with pytest.raises(MaddpgError, match="in use by another process"):
        resume(tmp_path)
    process.kill()
    process.wait()
    assert read_arrays(tmp_path / "checkpoint.npz")["trainer.steps"] == 0
    best = read_arrays(tmp_path / "policy.npz")
    assert best["step"] >= 3000
    with pytest.raises(KeyboardInterrupt):
        resume(tmp_path, callback=raise_interrupt)
    policy = read_arrays(tmp_path / "policy.npz")
    assert (policy["eval_score"], policy["step"]) >= (best["eval_score"], best["step"])


def test_output_directory_is_created_and_never_overwritten(tmp_path):
    assert (train(Config(**SETTINGS), tmp_path / "a" / "b").folder / "policy.npz").exists()
    (tmp_path / "thesis.txt").write_text("content")
    for out, message in [
        ("", "--out"),
        ("thesis.txt/run", "cannot create"),
        ("thesis.txt", "--out"),
    ]:
        with pytest.raises(MaddpgError, match=message):
            train(Config(**SETTINGS), tmp_path / out)
    assert sorted(os.listdir(tmp_path)) == ["a", "thesis.txt"]
    assert (tmp_path / "thesis.txt").read_text() == "content"


@pytest.mark.parametrize(
    "command_line",
    [
        "--colour red", "--variant best", "--steps 0", "--steps many", "--gamma 1.5", "--tau nan",
        "--actor-lr inf", "--seed -1", "--hidden 64", "--hidden 64 0", "--courts 100000",
        "--env pong", "--env-arg x", "--env-arg x=1", "--replay-size 3", "--hidden 1000000 1000000",
        "--batch-size 10000000000", "--steps 1.5", "--steps 1,5", "--steps 1e999", "--target high",
        "--init nowhere", "--replay-size 100000000000 --steps 100000000000",
    ],
)  # fmt: skip
def test_invalid_setting_error_names_flag_and_writes_nothing(tmp_path, monkeypatch, command_line):
    monkeypatch.chdir(tmp_path)
    argv = command_line.split()
    with pytest.raises(MaddpgError, match=argv[0]):
        run_command(*parse_arguments(argv))
    assert not os.listdir(tmp_path)


def test_train_rejects_a_dict_as_config():
    with pytest.raises(MaddpgError, match="must be a Config, not dict"):
        train({"steps": 10})


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"NUMPY") + 122] ^= 0xFF
    path.write_bytes(content)


def write_zip_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a0_w0.npy", bytes(260 * 2**20))


def replace_arrays(path, **arrays):
    np.savez(path, **dict(np.load(path)) | arrays)


@pytest.mark.parametrize(
    ("name", "command"), [("checkpoint.npz", resume), ("policy.npz", evaluate)]
)
@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (truncate_file, "is damaged"),
        (flip_byte, "is damaged"),
        (os.remove, "cannot read"),
        (write_zip_bomb, "272,629,760 bytes; the limit is 268,435,456"),
        (lambda path: replace_arrays(path, format=99), f"has format 99, .* {FORMAT_VERSION}"),
        (lambda path: replace_arrays(path, extra=np.array([print])), "Object arrays"),
        (lambda path: np.savez(path, other=1), "lacks"),
    ],
)
def test_corrupt_file_is_rejected_and_run_is_unchanged(
    finished_run, name, command, corrupt_file, message
):
    corrupt_file(finished_run / name)
    contents = {path: path.read_bytes() for path in finished_run.glob("[!.]*")}
    with pytest.raises(MaddpgError, match=message):
        command(finished_run)
    assert {path: path.read_bytes() for path in finished_run.glob("[!.]*")} == contents


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a0_w0": np.ones((33, 12))}, "has 33 observations and 2 actions, but right .* 24 obs"),
        ({"a0_w1": np.ones((5, 10))}, r"a0_w1 has shape \(5, 10\), .* \(12, 10\)"),
        ({"a0_b1": np.full(10, np.nan)}, "layer 1 of actor 0 .* NaN"),
    ],
)
def test_invalid_policy_error_names_the_mismatch(finished_run, arrays, message):
    replace_arrays(finished_run / "policy.npz", **arrays)
    with pytest.raises(MaddpgError, match=message):
        evaluate(finished_run)


def test_resume_error_names_the_changed_setting(finished_run):
    path = finished_run / "config.json"
    path.write_text(path.read_text().replace("12,", "20,", 1), encoding="utf-8-sig")
    with pytest.raises(MaddpgError, match="--hidden was 12 10, not 20 10"):
        resume(finished_run)


def test_keep_checkpoint_false_omits_only_the_checkpoint(tmp_path, reference_run):
    train(Config(**SETTINGS), tmp_path, keep_checkpoint=False)
    assert set(os.listdir(reference_run)) - set(os.listdir(tmp_path)) == {"checkpoint.npz"}
    assert_runs_equal(reference_run, tmp_path)


def test_run_killed_before_first_checkpoint_resumes(tmp_path, monkeypatch, reference_run):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointCallback, "save_checkpoint", raise_interrupt)
        train(Config(**SETTINGS), tmp_path)
    with pytest.raises(MaddpgError, match="resume"):
        train(Config(**SETTINGS), tmp_path)
    assert_runs_equal(resume(tmp_path).folder, reference_run)


def test_run_that_ends_in_warmup_fails_but_can_be_extended(tmp_path):
    with pytest.raises(MaddpgError, match=r"nothing was learned.*--warmup-steps 200"):
        train(Config(**SETTINGS | {"steps": 100}), tmp_path)
    assert not (tmp_path / "policy.npz").exists() and not (tmp_path / "summary.json").exists()
    assert resume(tmp_path, steps=400).summary["updates"] > 0


def test_locked_csv_file_does_not_stop_training(tmp_path, monkeypatch, reference_run, capsys):
    open_path, locked_names = Path.open, set()

    def open_unless_locked(path, mode="r", *args, **options):
        if path.name in locked_names and "r" not in mode:
            raise PermissionError(13, "Permission denied")
        return open_path(path, mode, *args, **options)

    def change_locks(row):
        locked_names.clear()
        locked_names.add("diagnostics.csv" if row["steps"] == 400 else "episodes.csv")

    monkeypatch.setattr(Path, "open", open_unless_locked)
    train(Config(**SETTINGS | {"eval_every": 400}), tmp_path, callback=change_locks)
    episode_count = count_rows(reference_run / "episodes.csv")
    assert count_rows(tmp_path / "diagnostics.csv") == 4
    assert count_rows(tmp_path / "episodes.csv") < episode_count
    assert count_rows(tmp_path / "episodes-complete.csv") == episode_count
    assert "episodes-complete.csv" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_replay_buffer_beyond_address_space_limit_is_rejected(tmp_path):
    setup_code = "import resource; resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)"
    argv = to_argv(episodes=10, replay_size=20_000_000)
    result = run_cli(*argv, program=make_patched_cli(setup_code), cwd=tmp_path)
    assert "--replay-size" in get_error_line(result)


@pytest.mark.parametrize(
    ("line", "name"), [("0::/a/b", "a/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_replay_buffer_beyond_cgroup_limit_is_rejected(tmp_path, monkeypatch, line, name):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("700000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text(f"{line}\n")
    monkeypatch.setattr("maddpg_np.training.memory.CGROUPS", tmp_path)
    monkeypatch.setattr("maddpg_np.training.memory.OWN_CGROUPS", tmp_path / "cgroup")
    with pytest.raises(MaddpgError, match=r"--replay-size .* 0\.7 GB"):
        train(Config(steps=2 * 10**6, replay_size=2 * 10**6), tmp_path / "run")


def test_large_observations_resume_without_a_second_buffer_and_keep_learning(tmp_path):
    settings = SETTINGS | {"steps": 1600, "replay_size": 1600, "warmup_steps": 1400, "workers": 0}
    config = Config(**settings, env=ConstantEnv, env_args={"obs_size": 10_000})
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path, callback=raise_interrupt)
    stored_bytes = (tmp_path / "checkpoint.npz").stat().st_size
    allocated_bytes = 2 * 1600 * 10_000 * 4
    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            resume(tmp_path, steps=1608, callback=raise_interrupt)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < allocated_bytes + 0.7 * stored_bytes

    updates = resume(tmp_path, steps=1616).summary["updates"]
    assert read_checkpoint_array(tmp_path, "replay.observations").nbytes < 25e6
    assert resume(tmp_path, steps=1680).summary["updates"] == updates + 4


def test_callback_receives_each_evaluation_and_can_stop_training(tmp_path, reference_run):
    rows = []
    result = train(Config(**SETTINGS), tmp_path, callback=lambda row: rows.append(row) or True)
    assert (result.summary["steps"], result.summary["ending"]) == (800, "callback")
    result = resume(result, callback=lambda row: rows.append(row) or True)
    assert result.summary["ending"] == "length"
    log = read_csv(tmp_path / "diagnostics.csv")
    assert list(rows[0]) == [*log, "eval_length", "train_score", "train_length"]
    for column, values in log.items():
        assert_allclose([row[column] for row in rows], values)
    assert rows[-1]["train_score"] == pytest.approx(result.episodes["score"][-100:].mean())
    assert_runs_equal(tmp_path, reference_run)


def test_callback_row_has_length_and_success_rate(tmp_path):
    rows = []
    train(Config(**SETTINGS, env=ConstantEnv), tmp_path, callback=rows.append)
    for prefix in ("train", "eval"):
        metrics = [rows[-1][f"{prefix}_{name}"] for name in ("score", "length", "success_rate")]
        assert metrics == [5, 5, 1]
