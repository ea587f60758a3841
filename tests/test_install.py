"""Numba's cache, missing extras, and import dependencies."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import numba
import pytest
from conftest import (
    ROOT,
    TINY_SETTINGS,
    assert_runs_equal,
    get_error_line,
    make_patched_cli,
    read_checkpoint_array,
    run_cli,
    to_argv,
)
from numpy.testing import assert_allclose

from maddpg_np import Config, MaddpgError, train
from maddpg_np.cli import wrap_system_errors


@pytest.fixture
def train_in_copy(tmp_path):
    """Copy the source without caches. Return a function that trains with the copy and returns
    whether Numba compiled."""
    for package in ("maddpg_np", "tennis_sim"):
        shutil.copytree(
            ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    program = [sys.executable, shutil.copy(ROOT / "run.py", tmp_path)]

    def run_training(out, **env):
        result = run_cli(*to_argv(**TINY_SETTINGS, out=tmp_path / out), program=program, env=env)
        assert result.returncode == 0, result.stderr
        return "Numba is compiling" in result.stdout

    return run_training


def test_numba_cache_gives_same_run_and_is_invalidated_by_edits(tmp_path, train_in_copy):
    assert train_in_copy("cold", PYTHONHASHSEED="1")
    assert not train_in_copy("warm", PYTHONHASHSEED="2")
    assert_runs_equal(tmp_path / "cold", tmp_path / "warm")
    for before, after, file, old, new in [
        ("warm", "moon", "tennis_sim/physics.py", "GRAVITY = 9.81", "GRAVITY = 1.62"),
        ("moon", "leaky", "maddpg_np/core/layers.py", "else zero", "else dy[i, j] / 9"),
    ]:
        (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
        assert train_in_copy(after)
        old_weights, new_weights = (
            read_checkpoint_array(tmp_path / run, "actor.weights") for run in (before, after)
        )
        assert (old_weights != new_weights).any()


@pytest.mark.parametrize("size", [0, 40])
def test_truncated_numba_cache_index_error_gives_remedy(tmp_path, size):
    (tmp_path / "kernel.py").write_text("def add(a, b):\n    return a + b\n")
    add = runpy.run_path(str(tmp_path / "kernel.py"), run_name="__main__")["add"]
    dispatcher = numba.njit(cache=True)(add)
    dispatcher(1, 2)
    [index] = Path(dispatcher.stats.cache_path).glob("*.nbi")
    os.truncate(index, size)
    remedy = re.escape(f"delete the .nbi files in {index.parent}")
    with pytest.raises(MaddpgError, match=remedy), wrap_system_errors():
        numba.njit(cache=True)(add)(1, 2)
    index.unlink()
    assert numba.njit(cache=True)(add)(1, 2) == 3


def test_training_works_without_writable_cache_directory(tmp_path, train_in_copy):
    # Root ignores permissions, so block each cache directory with a regular file.
    for directory in {file.parent for file in tmp_path.rglob("*.py")}:
        (directory / "__pycache__").touch()
    invalid_home = str(tmp_path / "run.py" / "home")
    assert train_in_copy(
        "run",
        HOME=invalid_home,
        XDG_CACHE_HOME=invalid_home,
        XDG_CONFIG_HOME=invalid_home,
        NUMBA_CACHE_DIR="",
    )
    assert (tmp_path / "run" / "curve.png").exists() and not list(tmp_path.rglob("*.nbi"))


def test_run_without_jit_matches_compiled_run(tmp_path):
    settings = TINY_SETTINGS | {"steps": 600}
    result = run_cli(*to_argv(**settings, out=tmp_path / "python"), env={"NUMBA_DISABLE_JIT": "1"})
    assert result.returncode == 0, result.stderr
    train(Config(**settings), tmp_path / "numba")
    for name in ("actor.weights", "critic.weights", "replay.observations", "replay.action"):
        expected, actual = (
            read_checkpoint_array(tmp_path / run, name) for run in ("python", "numba")
        )
        assert_allclose(expected, actual, atol=1e-3)


@pytest.mark.parametrize(
    ("module", "extra", "argv"),
    [
        ("pettingzoo", "pettingzoo", ["--env", "pettingzoo:x"]),
        ("gymnasium", "gymnasium", ["--env", "gymnasium:x"]),
        ("grpc", "unity", ["--env", "unity:x"]),
        ("distributed", "cluster", ["compare", "--scheduler", "127.0.0.1:1"]),
    ],
)
def test_missing_extra_error_gives_install_command(tmp_path, module, extra, argv):
    result = run_cli(
        *argv, program=make_patched_cli(f"sys.modules[{module!r}] = None"), cwd=tmp_path
    )
    assert f'pip install ".[{extra}]"' in get_error_line(result)


def test_help_does_not_import_numpy():
    result = run_cli("--help", program=make_patched_cli("sys.modules['numpy'] = None"))
    assert result.returncode == 0 and "--variant" in result.stdout


def test_core_does_not_import_envs_storage_or_plotting():
    code = "import sys, maddpg_np.core.trainer; print(*sys.modules)"
    loaded = set(run_cli("-c", code, program=[sys.executable], cwd=ROOT).stdout.split())
    assert "maddpg_np.core.maddpg" in loaded
    assert not loaded & {"tennis_sim", "maddpg_np.envs", "maddpg_np.storage", "matplotlib", "PIL"}
