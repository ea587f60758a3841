"""Files of every released format open whole, and the exported files match the live networks."""

import json
import shutil

import numpy as np
import pytest
from conftest import (
    ROOT,
    TINY_SETTINGS,
    TOY_ENVS,
    make_trained_trainer,
    read_checkpoint_array,
    read_code_blocks,
)
from numpy.testing import assert_allclose, assert_array_equal
from toy_envs import ToyEnv

from maddpg_np import (
    Config,
    MaddpgError,
    compare,
    evaluate,
    load_config,
    load_policy,
    resume,
    train,
)
from maddpg_np.core.layers import Dense, Layer
from maddpg_np.core.networks import Actor
from maddpg_np.evaluation.policy import Policy
from maddpg_np.storage.export import export_critic, export_policy
from maddpg_np.storage.files import read_arrays
from maddpg_np.storage.tables import read_csv

DATA = ROOT / "tests" / "data"
INHERITED_LAYER_NORM = TINY_SETTINGS | {"layer_norm": "auto"}


def copy_fixture(name, tmp_path):
    return shutil.copytree(DATA / name, tmp_path / name)


def assert_replay_migrated(run_directory, old_rows, old_insert_count):
    """Earlier formats have one row per transition, in ring order. The new order is oldest first."""
    names = "observations", "obs", "action", "reward", "discount", "active", "next_obs"
    observations, obs, *others, next_obs = (
        read_checkpoint_array(run_directory, f"replay.{name}") for name in names
    )
    rows = np.hstack([observations[obs], *others, observations[next_obs]])
    assert_array_equal(rows, np.roll(old_rows, -old_insert_count, axis=0))


@pytest.mark.parametrize("name", ["format1", "format2", "format3", "format4", "format5"])
def test_released_run_directory_opens_and_resumes(tmp_path, name):
    directory = copy_fixture(name, tmp_path)
    expected = json.loads((DATA / f"{name}-actions.json").read_text())
    old_tables = {file: read_csv(directory / file) for file in ("episodes.csv", "diagnostics.csv")}
    resume(directory)
    actions = load_policy(directory)(expected["observations"])
    assert_allclose(actions, expected["actions"], atol=1e-5)
    assert resume(directory, steps=2000).summary["steps"] == 2000
    for file, old_table in old_tables.items():
        table = read_csv(directory / file)
        old_row_count = len(old_table["steps"])
        assert len(table["steps"]) > old_row_count
        np.testing.assert_equal({key: table[key][:old_row_count] for key in old_table}, old_table)


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_format_1_and_2_networks_and_replay_are_migrated(tmp_path, name):
    directory = copy_fixture(name, tmp_path)
    old = read_arrays(directory / "checkpoint.npz")
    resume(directory)
    assert_replay_migrated(directory, old["replay"], json.loads(old["state"].item())["added"])
    assert_array_equal(read_checkpoint_array(directory, "normalizer.gain"), old["gain"][:48])
    assert read_checkpoint_array(directory, "values.scale") == pytest.approx(1 / old["gain"][52])
    for network in ("actor", "critic"):
        for key, old_suffix in [
            (f"{network}.weights", "weights"),
            (f"target_{network}.weights", "target"),
            (f"{network}_adam.square", "square"),
        ]:
            assert_array_equal(
                read_checkpoint_array(directory, key), old[f"{network}0_{old_suffix}"]
            )


@pytest.mark.parametrize("name", ["format3", "format4"])
def test_format_3_and_4_state_is_migrated(tmp_path, name):
    directory = copy_fixture(name, tmp_path)
    old = read_arrays(directory / "checkpoint.npz")
    resume(directory)
    new = read_arrays(directory / "checkpoint.npz")
    keys = [key for key in old if key.startswith(("trainer.maddpg.", "env."))]
    assert len(keys) > 18
    for key in keys:
        if name == "format4" or not key.endswith(("largest_reward", "variance")):
            assert_array_equal(new[key], old[key], key)
    assert_replay_migrated(directory, old["trainer.replay.filled"], old["trainer.replay.added"])
    old_pending, pending = (arrays["trainer.replay.open_rows"] for arrays in (old, new))
    assert_array_equal(pending >= 0, old_pending >= 0)
    assert_array_equal(
        new["trainer.replay.action"][pending[pending >= 0]],
        old["trainer.replay.filled"][old_pending[old_pending >= 0], 48:52],
    )
    assert np.isnan(read_csv(directory / "diagnostics.csv")["earned"]).all() == (name == "format3")


def test_format_4_run_keeps_its_hyperparameters_but_a_new_run_from_it_resolves_them():
    assert load_config(DATA / "format4").action_scale == 1
    assert load_config(DATA / "format4", seed=1).action_scale == "auto"


def test_format_2_shared_actor_without_agent_id_is_preserved(tmp_path):
    directory = copy_fixture("format2-shared", tmp_path)
    obs = np.random.default_rng(0).normal(size=(5, 2, 1))
    expected = load_policy(directory)(obs)  # Its only evaluation was at its last step.
    (directory / "policy.npz").unlink()
    env_file = shutil.copy(ROOT / "tests" / "toy_envs.py", tmp_path / "tasks.py")
    resume(directory, env=f"pettingzoo:{env_file}")
    assert len(load_policy(directory).actors) == 2
    assert_allclose(load_policy(directory)(obs), expected, atol=1e-6)
    assert resume(directory, steps=600).summary["steps"] == 600


def test_old_study_is_reported_but_not_extended(tmp_path):
    study = tmp_path / "study"
    shutil.copytree(DATA / "format2", study / "improved-seed0")
    shutil.copy(DATA / "format2" / "config.json", study / "study.json")
    before = (study / "study.json").read_bytes()
    assert compare([study], out=tmp_path / "report").summaries["improved"][0]["episodes"] == 92
    with pytest.raises(MaddpgError, match=r"`compare .*study`"):
        compare(Config(**TINY_SETTINGS), 1, study)
    assert (study / "study.json").read_bytes() == before


def test_run_trained_without_action_masks_keeps_ignoring_them(tmp_path):
    class OptionalMaskEnv(ToyEnv):
        infos = {}  # noqa: RUF012

        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], self.infos

    config = Config(
        **TINY_SETTINGS, env=OptionalMaskEnv, env_args={"action_key": "discrete"}, courts=4
    )
    train(config, tmp_path)
    OptionalMaskEnv.infos = {"b": {"action_mask": [1, 1, 1]}}
    assert not load_policy(resume(tmp_path, steps=2000)).uses_action_masks
    assert evaluate(tmp_path, 2)["length"] == 3


SMALL = {"warmup_steps": 100, "hidden": (8, 7), "courts": 4, "update_every": 8}
EXPORT_CASES = [
    {"env": "tennis", "variant": "improved", "layer_norm": True, "action_scale": 3},
    {
        "env": "tennis",
        "share": False,
        "variant": "ddpg",
        "hidden": (8, 7, 6),
        "actor_hidden": (5, 4),
    },
    {
        "env_args": {
            "names": ["a_0", "b", "a_1", "c"],
            "action_key": "uneven",
            "offset": 30,
            "reward_scale": 50,
        }
    },
    {"env_args": {"names": ["a_0", "a_1"]}, "variant": "improved"},
    {"env_args": {"names": ["c", *(f"a_{n}" for n in range(11)), "b"], "action_key": "uneven"}},
]


@pytest.mark.parametrize("settings", EXPORT_CASES)
def test_exported_policy_matches_live_actors(settings):
    trainer = make_trained_trainer(600, **SMALL | settings)
    expected = trainer.maddpg.act(trainer.obs)
    assert_allclose(Policy(export_policy(trainer.maddpg)).act(trainer.obs), expected, atol=1e-4)


@pytest.mark.parametrize("settings", EXPORT_CASES)
def test_documented_critic_formula_matches_live_critics(settings, tmp_path, monkeypatch):
    trainer = make_trained_trainer(600, **SMALL | settings)
    maddpg = trainer.maddpg
    sample = trainer.replay.sample(9, trainer.rng)
    monkeypatch.chdir(tmp_path)
    np.savez("critic.npz", **export_critic(maddpg))
    exec(read_code_blocks("files.md", "python")[0].partition("print(")[0], namespace := {})

    obs = np.split(sample.obs, np.cumsum([a.obs_size for a in maddpg.agents])[:-1], axis=1)
    scaled = np.split(sample.action, np.cumsum([a.action_size for a in maddpg.agents])[:-1], axis=1)
    actions = [agent.unscale_action(a) for agent, a in zip(maddpg.agents, scaled, strict=True)]
    rows = list(zip(zip(*obs, strict=True), zip(*actions, strict=True), strict=True))
    batches = maddpg.build_batches(sample, trainer.rng)
    for learner, batch in zip(maddpg.learners, batches, strict=True):
        normalizer = learner.value_normalizer
        expected = normalizer.denormalize(learner.critic.forward(batch.context, batch.action))
        for member_index, agent_index in enumerate(learner.group):
            q = [[namespace["q_value"](*row, agent_index)] for row in rows]
            agent_rows = slice(member_index, None, len(learner.group))
            assert_allclose(q, expected[agent_rows], atol=1e-3 * normalizer.scale)


def test_critic_file_grows_linearly_with_agent_count():
    def get_critic_bytes(agent_count):
        env_args = {"names": [f"a_{n}" for n in range(agent_count)], "length": 1000}
        arrays = export_critic(make_trained_trainer(0, env_args=env_args).maddpg)
        return sum(np.asarray(array).nbytes for array in arrays.values())

    assert get_critic_bytes(200) < 10 * get_critic_bytes(20)


class HalvingLayer(Layer):
    def forward(self, x):
        return x / 2

    def backward(self, dy, compute_parameter_gradients):
        return dy / 2


def add_custom_layer(monkeypatch):
    original = Actor.__init__

    def initialize(actor, agent, stack, dtype):
        original(actor, agent, [*stack, HalvingLayer()], dtype)

    monkeypatch.setattr(Actor, "__init__", initialize)


def change_hidden_activation(monkeypatch):
    original = Dense.forward
    monkeypatch.setattr(Dense, "forward", lambda layer, x: original(layer, np.minimum(x, 0.5)))


def change_output_activation(monkeypatch):
    monkeypatch.setattr(
        Actor, "act", lambda actor, obs: np.sin(2 * actor.compute_preactivation(obs))
    )


@pytest.mark.parametrize(
    "edit", [add_custom_layer, change_hidden_activation, change_output_activation]
)
def test_actor_outside_policy_format_is_rejected_before_training(tmp_path, monkeypatch, edit):
    edit(monkeypatch)
    with pytest.raises(MaddpgError, match=r"policy\.npz cannot express this actor: it"):
        train(Config(**TINY_SETTINGS), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_init_loads_networks_and_normalization_of_saved_policy(tmp_path):
    config = Config(**TINY_SETTINGS, variant="maddpg", actor_hidden=(5, 4), action_scale=2)
    source = train(config, tmp_path / "source", keep_checkpoint=False)
    settings = TINY_SETTINGS | {"hidden": "auto", "steps": 40, "courts": 1}  # Too short to update.
    copy = train(Config(**settings, init=source), tmp_path / "copy")
    assert evaluate(copy, 10)["length"] == pytest.approx(evaluate(source, 10)["length"], rel=0.2)
    expected, actual = (read_arrays(run.folder / "learners.npz") for run in (source, copy))
    for suffix in ("actor.weights", "critic.weights", "values.scale"):
        key = f"trainer.maddpg.learners.0.{suffix}"
        assert_array_equal(actual[key], expected[key])
    assert actual["trainer.maddpg.normalizer.statistics"][:, 0].max() > 1600
    assert load_config(copy).action_scale == 2


def test_init_accepts_format_2(tmp_path):
    train(Config(**INHERITED_LAYER_NORM | {"steps": 40}, init=DATA / "format2"), tmp_path)
    expected = read_arrays(DATA / "format2" / "checkpoint.npz")["actor0_weights"]
    assert_array_equal(read_checkpoint_array(tmp_path, "actor.weights"), expected)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden": (12, 11)}, "--hidden was 12 10, not 12 11"),
        ({"variant": "ddpg"}, "--variant was improved, not ddpg"),
        ({"share": False}, "shar"),
        ({"env": TOY_ENVS}, "24 observations.* but --env has .*1 observations"),
    ],
)
@pytest.mark.parametrize("name", ["format2", "format3"])
def test_incompatible_init_is_rejected(tmp_path, name, settings, cause):
    with pytest.raises(MaddpgError, match=cause):
        train(Config(**INHERITED_LAYER_NORM | settings, init=DATA / name), tmp_path / "run")
    assert not (tmp_path / "run").exists()
