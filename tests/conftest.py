import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from maddpg_np import Config
from maddpg_np.core.trainer import Trainer
from maddpg_np.defaults import EnvProperties, resolve_config
from maddpg_np.envs import open_env
from maddpg_np.storage.files import read_arrays
from maddpg_np.storage.tables import read_csv

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
RUN = [sys.executable, str(ROOT / "run.py")]
SAVEFIG = Figure.savefig
SHORT_BASELINES_PATCH = "import maddpg_np.evaluation.baselines as b; b.BASELINE_STEP_BUDGET = 50"
TOY_ENVS = f"pettingzoo:{ROOT / 'tests' / 'toy_envs.py'}"

# A run of about 0.1 s that still warms up, updates, wraps its replay buffer and is evaluated.
TINY_SETTINGS = {
    "steps": 1600, "warmup_steps": 200, "random_steps": 400, "replay_size": 512, "hidden": (12, 10),
    "batch_size": 16, "eval_every": 800, "eval_episodes": 4, "final_episodes": 4,
    "update_every": 16, "target": None, "layer_norm": True,
}  # fmt: skip

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and file modes")


def to_argv(**settings):
    argv = []
    for name, value in settings.items():
        flag_name = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{flag_name}" if value else f"--no-{flag_name}")
        else:
            argv += [f"--{flag_name}", *(value if isinstance(value, tuple) else [value])]
    return [str(argument) for argument in argv]


def run_cli(*argv, env=None, program=RUN, **options):
    """Run the command line in a subprocess, without a display."""
    env = {name: value for name, value in os.environ.items() if "DISPLAY" not in name} | (env or {})
    command = [*program, *map(str, argv)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, **options)


def make_patched_cli(setup_code):
    """Return a command that runs `setup_code` and then the command line."""
    prefix = f"import sys; sys.path.insert(0, {str(ROOT)!r})"
    main = "from maddpg_np.cli import main; sys.exit(main())"
    return [sys.executable, "-c", f"{prefix}\n{setup_code}\n{main}"]


def make_config(**settings):
    """Return a Config that is resolved for one environment without default overrides."""
    return resolve_config(Config(**settings), EnvProperties({"courts": 1}))


def make_trained_trainer(step_count, **settings):
    """Return a trainer after `step_count` steps, by default in one toy environment."""
    config = make_config(**{"env": TOY_ENVS} | settings)
    with open_env(config, config.courts) as env:
        trainer = Trainer(config, env.agents, env.reset(0))
        loop = trainer.train(env.step)
        while trainer.steps < step_count:
            next(loop)
    return trainer


def get_replay_field(replay, field):
    return getattr(replay.get_transitions(np.arange(len(replay))), field).squeeze().tolist()


def read_checkpoint_array(run_directory, key_suffix):
    arrays = read_arrays(run_directory / "checkpoint.npz")
    return next(value for key, value in arrays.items() if key.endswith(f".{key_suffix}"))


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def get_error_line(result):
    """Return the single line that a failed command printed to stderr."""
    assert result.returncode != 0
    [line] = result.stderr.strip().splitlines()
    return line


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.02)


def count_rows(path):
    return path.read_text().count("\n") - 1 if path.exists() else 0


def assert_runs_equal(first, second):
    """Assert that two run directories are equal bit for bit, except for wall-clock times."""
    for name in ("episodes.csv", "diagnostics.csv"):
        tables = [read_csv(directory / name) | {"seconds": 0} for directory in (first, second)]
        np.testing.assert_equal(*tables)
    ignored = dict.fromkeys(["config", "seconds", "episodes.log.values", "tests.values"], 0)
    for name in ("policy.npz", "checkpoint.npz"):
        if name == "policy.npz" or (second / name).exists():
            arrays = [read_arrays(directory / name) | ignored for directory in (first, second)]
            np.testing.assert_equal(*arrays)


@pytest.fixture(autouse=True, scope="session")
def isolate_allowlist(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True, scope="session")
def limit_threads_and_skip_rendering():
    """Rendering takes most of a tiny run's time. Subprocesses still render their figures."""
    with threadpool_limits(1), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda *_, **__: None)
        yield


@pytest.fixture
def render_figures(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", SAVEFIG)


@pytest.fixture
def start():
    """Return a function that starts the command line as a new process group, as a shell does."""
    processes = []

    def start_process(*argv, program=RUN, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [*program, *map(str, argv)]
        processes.append(subprocess.Popen(command, start_new_session=True, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
