"""Stepping environments in worker processes."""

import json
import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import replace

import loky
import numpy as np
import psutil
import pytest
import toy_envs
from conftest import (
    ROOT,
    SHARED,
    TINY_SETTINGS,
    TOY_ENVS,
    assert_runs_equal,
    needs_shared,
    posix_only,
    run_cli,
    to_argv,
    wait_until,
)
from numpy.testing import assert_equal
from toy_envs import GlobalRngEnv

from maddpg_np import Config, MaddpgError, evaluate, resume, train
from maddpg_np.envs import open_env
from maddpg_np.envs.adapters import vector_env, workers

SCRIPT_WITHOUT_MAIN_GUARD = """
import os, sys
import gymnasium
from maddpg_np import Config
from maddpg_np.envs import open_env

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))
    def reset(self, seed=None, options=None):
        return [os.getpid(), "numba" in sys.modules], {}
    def step(self, action):
        return [0, 0], 0, False, False, {}

gymnasium.register("Script-v0", Env)
for spec in ("gymnasium:Script-v0", lambda: gymnasium.make("Script-v0", disable_env_checker=True)):
    with open_env(Config(env=spec, workers=1), 1) as env:
        [[pid, has_numba]] = env.reset(0)
        print(pid != os.getpid(), has_numba == 0)
"""


def collect_steps(config, num_envs=5):
    """Return the number of workers, and everything that 12 steps and a restore give."""
    rng = np.random.default_rng(0)
    with open_env(config, num_envs) as env:
        results = [env.reset(3)]
        action_size = sum(agent.action_size for agent in env.agents)
        for actions in rng.uniform(-1, 1, (12, num_envs, action_size)).astype(np.float32):
            results.append(env.step(actions))
        state = env.state_dict()
        assert_equal(env.load_state_dict(state), results[-1].obs)
        assert_equal(env.state_dict(), state)
        return len(env.workers), [*results, state]


@pytest.fixture
def auto_uses_two_processes(monkeypatch):
    monkeypatch.setattr(vector_env, "choose_process_count", lambda *_: 2)


def test_steps_do_not_depend_on_worker_count(auto_uses_two_processes):
    config = Config(env=GlobalRngEnv, workers=0)
    _, expected = collect_steps(config)
    for setting in (2, "auto"):
        assert_equal(collect_steps(replace(config, workers=setting)), (2, expected))


def test_auto_stays_in_process_if_worker_would_differ(auto_uses_two_processes, monkeypatch):
    lock = threading.Lock()  # It cannot be pickled.
    monkeypatch.setattr(
        toy_envs.ToyEnv, "compute_reward", lambda *_: 7.0
    )  # A worker imports the original.
    for env in (toy_envs.ToyEnv, lambda: lock and toy_envs.ToyEnv()):
        assert_equal(collect_steps(Config(env=env)), collect_steps(Config(env=env, workers=0)))
    with pytest.raises(MaddpgError, match=r"cannot be sent to a worker.*workers=0"):
        collect_steps(Config(env=env, workers=1))


@pytest.mark.parametrize(
    ("step_seconds", "num_envs", "run_steps", "expected"),
    [
        (1e-5, 16, None, 1),
        (1e-4, 16, None, 2),
        (1e-3, 16, 50_000, 8),
        (1e-3, 16, 1000, 1),
        (1e-3, 2, None, 2),
    ],
)
def test_auto_process_count_follows_cost(monkeypatch, step_seconds, num_envs, run_steps, expected):
    monkeypatch.setattr(loky, "cpu_count", lambda: 8)
    assert vector_env.choose_process_count(step_seconds, num_envs, run_steps) == expected


def test_script_needs_no_main_guard_and_worker_does_not_import_numba(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    result = run_cli(
        tmp_path / "script.py", program=[sys.executable], env={"PYTHONPATH": str(ROOT)}
    )
    assert result.stdout.split() == ["True"] * 4, result.stderr


@needs_shared
def test_single_instance_and_shared_simulator_train_with_one_worker_each(tmp_path):
    for name, worker_count in [("Reach", 0), ("SingleInstance", 2), ("SharedSimulator", 2)]:
        env = f"gymnasium:{SHARED / 'gym_cases.py'}:{name}"
        config = Config(**TINY_SETTINGS | {"steps": 400}, env=env, courts=2, workers=worker_count)
        assert_runs_equal(train(config, tmp_path / name).folder, tmp_path / "Reach")
    assert evaluate(tmp_path / "SingleInstance")["score"] == evaluate(tmp_path / "Reach")["score"]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    config = Config(**TINY_SETTINGS, env=TOY_ENVS, env_args={"offset": 5}, courts=4)
    return train(config, tmp_path_factory.mktemp("reference"), quiet=True).folder


@posix_only
@pytest.mark.parametrize(
    ("fault", "worker_count", "error_type", "expected"),
    [
        ("raise", 0, FileNotFoundError, "a bug in the environment"),
        ("raise", 1, RuntimeError, r'(?s)toy_envs.py", line .*FileNotFoundError: a bug'),
        ("kill", 1, MaddpgError, r"worker \d+ was killed by signal 9"),
        ("hang", 1, MaddpgError, r"worker \d+ did not finish step\(\)"),
    ],
)
def test_failed_step_is_reported_and_run_resumes_exactly(
    tmp_path, monkeypatch, reference_run, fault, worker_count, error_type, expected
):
    monkeypatch.setattr(workers, "TIMEOUT_FACTORS", workers.TIMEOUT_FACTORS | {"step": 0.02})
    env_args = {"fault": fault, "fault_step": 302, "offset": 5}
    config = Config(
        **TINY_SETTINGS, env=TOY_ENVS, env_args=env_args, courts=4, workers=worker_count
    )
    with pytest.raises(error_type, match=expected):
        train(config, tmp_path)
    assert not multiprocessing.active_children()
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"workers": 0}))
    assert_runs_equal(resume(tmp_path).folder, reference_run)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@posix_only
@pytest.mark.parametrize("signal_number", [2, 9], ids=["SIGINT", "SIGKILL"])
def test_no_process_outlives_parent_even_if_env_hangs(tmp_path, start, signal_number):
    argv = to_argv(**TINY_SETTINGS, env=TOY_ENVS, courts=4, workers=1, out=tmp_path)
    process = start(*argv, "--env-arg", "fault=hang", "--env-arg", "fault_step=5")
    assert "hanging\n" in process.stdout
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 2
    os.killpg(process.pid, signal_number)
    _, stderr = process.communicate(timeout=20)
    wait_until(lambda: not any(map(is_running, children)), timeout=5)
    if signal_number == signal.SIGINT:
        assert process.returncode == 130 and "Traceback" not in stderr
