"""`export`, checked with onnxruntime against the loaded policy."""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose

from maddpg_np import MaddpgError, load_policy
from maddpg_np.evaluation.onnx_export import export

TENNIS_RUN = ROOT / "tests" / "data" / "format1"


def make_actor_arrays(index, sizes, **keys):
    rng = np.random.default_rng(index)
    for n, shape in enumerate(pairwise(sizes)):
        keys |= {f"w{n}": rng.normal(size=shape) / 2, f"b{n}": rng.normal(size=shape[1])}
    return {f"a{index}_{key}": value for key, value in keys.items()}


def save_policy(directory, arrays):
    np.savez(directory / "policy.npz", **arrays)
    return directory / "policy.npz"


def run_model(path, obs):
    onnx.checker.check_model(onnx.load(path), full_check=True)
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: np.float32(obs)})


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"low": [0], "high": [10]},
        {"low": [-3, 0.1, 2, -1e3, 0], "high": [-1, 0.7, 2, 1e3, 1]},
        {"start": -2},
        {"start": [1, -4], "choices": [2, 3]},
        {"start": 0, "masked": True},
        {"start": [1, -4], "choices": [2, 3], "masked": True},
    ],
    ids=str,
)
def test_model_matches_policy_for_any_batch_size(tmp_path, keys):
    path = save_policy(tmp_path, make_actor_arrays(0, [8, 7, 6, 5], **keys))
    model_path = export(path, tmp_path / "policy.onnx")
    rng = np.random.default_rng(0)
    obs = 3 * rng.normal(size=(200, 8))
    obs[:, 3:] = np.hstack([rng.permuted([row] * 200, axis=1) for row in ([0, 1], [0, 1, 1])])
    for batch in (obs[:1], obs):
        expected = load_policy(path)(batch)
        action = run_model(model_path, batch)[0]
        assert (action.shape, action.dtype) == (expected.shape, expected.dtype)
        assert_allclose(action, expected, rtol=1e-4, atol=1e-5)
    assert len(np.unique(action, axis=0)) > 1


def test_saturated_actions_stay_within_bounds(tmp_path):
    low, high = np.sort(np.random.default_rng(0).normal(size=(2, 50)), axis=0).astype(np.float32)
    arrays = {"a0_w0": np.ones((1, 50)), "a0_b0": np.zeros(50), "a0_low": low, "a0_high": high}
    model_path = export(save_policy(tmp_path, arrays), tmp_path / "policy.onnx")
    [action] = run_model(model_path, [[-100], [100]])
    assert ((low <= action) & (action <= high)).all()


def test_stochastic_model_samples_allowed_actions_with_its_probabilities(tmp_path):
    keys = {"w0": np.zeros((5, 5)), "b0": np.log([1, 3, 1, 50, 4]), "masked": True, "draws": True}
    keys |= {"start": [0, 10], "choices": [2, 3]}
    path = save_policy(tmp_path, {f"a0_{key}": value for key, value in keys.items()})
    onnxruntime.set_seed(0)
    obs = np.tile([1, 1, 1, 0, 1], (20_000, 1))
    action, probabilities = run_model(export(path, tmp_path / "policy.onnx"), obs)
    expected = [0.25, 0.75, 0.2, 0, 0.8]
    assert_allclose(probabilities[0], expected, rtol=1e-5)
    assert_allclose([(action == k).sum() / len(obs) for k in (0, 1, 10, 11, 12)], expected, 0.07)


def test_export_reads_run_directory_and_uses_old_onnx_versions(tmp_path):
    model_path = export(TENNIS_RUN, tmp_path / "new" / "policy.onnx")
    obs = np.random.default_rng(0).normal(size=(4, 2, 24))
    [action] = run_model(model_path, obs[:, 0])
    assert_allclose(action, load_policy(TENNIS_RUN)(obs)[:, 0], atol=1e-5)
    model = onnx.load(model_path)
    assert (model.ir_version, model.opset_import[0].version) == (7, 13)


@pytest.fixture
def team_policy(tmp_path):
    arrays = make_actor_arrays(0, [3, 2]) | make_actor_arrays(1, [3, 2])
    return save_policy(tmp_path, arrays | {"agents": ["1", "bee"]})


@pytest.mark.parametrize(("agent", "index"), [("bee", 1), (1, 1), ("0", 0), ("1", 0)])
def test_agent_is_selected_by_name_and_then_by_index(tmp_path, team_policy, agent, index):
    [action] = run_model(export(team_policy, tmp_path / "policy.onnx", agent), np.ones((1, 3)))
    assert_allclose(action[0], load_policy(team_policy)(np.ones((2, 3)))[index], rtol=1e-5)


@pytest.mark.parametrize("agent", [None, "wasp", 2, -1])
def test_missing_or_unknown_agent_lists_the_agents(tmp_path, team_policy, agent):
    with pytest.raises(MaddpgError, match=r"--agent to an index from 0 to 1 or .*'bee'"):
        export(team_policy, tmp_path / "policy.onnx", agent)
    assert not (tmp_path / "policy.onnx").exists()


def test_export_never_overwrites_a_file(tmp_path, team_policy):
    content = team_policy.read_bytes()
    with pytest.raises(MaddpgError, match="exists; delete it or choose another --out"):
        export(team_policy, team_policy, "bee")
    assert team_policy.read_bytes() == content


def test_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(MaddpgError, match=r"cannot write .*No space left"):
        export(TENNIS_RUN, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_missing_onnx_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(MaddpgError, match=r"pip install .*\[onnx\]"):
        export(TENNIS_RUN, tmp_path / "policy.onnx")
