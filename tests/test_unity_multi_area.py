"""Release builds with several training areas, against a fake player that follows ML-Agents' C#."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import posix_only
from fake_unity_player import write_build
from numpy.testing import assert_array_equal
from test_unity import assert_players_exit, open_build, train_build  # noqa: F401

from maddpg_np import Config, MaddpgError, evaluate, load_config, resume, train, watch
from maddpg_np.core.environment import AgentSpec, Step
from maddpg_np.core.maddpg import make_sharing_groups
from maddpg_np.envs.unity import api_v1
from maddpg_np.envs.unity.messages import RESET_COMMAND, UnityMessageProto
from maddpg_np.storage.files import read_arrays

pytestmark = posix_only
RECORDINGS = {  # Serialized by mlagents-envs 0.28.0.
    "initialization": "0a0308c8011a23122108071205312e352e301a06302e32382e30220c0801100118012001"
    "300138012801",
    "reset": "0a0308c8011a5a0a5820012a542c3451e97e4fea11b238784f4387d1f7080000000200000000"
    "00a0412c3451e97e4fea11b238784f4387d1f70800000003000000ffffffff2c3451e97e4fea"
    "11b238784f4387d1f708000000040000003c000000",
    "continuous": "0a0308c8011a1f0a1d0a1b0a014212160a140a080000803f000000bf32080000803f000000bf",
    "discrete": "0a0308c8011a190a170a150a014212100a0e0a080000803f000000403a020102",
    "output": "0a0308c801124f0a30122e0a014212290a273d0000003f4001480150095a0200016a0f0a0102"
    "220a0a080000803f000080bf70037d00000040121b1205312e352e302a121a010630013a0142"
    "4a08080410021a020203",
}
FAST_LEARNING_SETTINGS = {"steps": 4800, "gamma": 0.8, "hidden": (32, 32)}
NUMBERED_BEHAVIORS = ["Agent1?team=0", "Agent2?team=0"]


def write_scene(directory, scene, area_count=1, **options):
    return write_build(directory, "api_v1", scene=scene, area_count=area_count, **options)


def write_group_scene(directory, behaviors, area_count=2, **options):
    """Write a scene in which each group receives a reward of 1 per step."""
    return write_scene(
        directory, "GoalArea", area_count, behaviors=behaviors, grouped=True, **options
    )


def collect_steps(file, step_count):
    """Return no-op steps from the end of the unscored episodes, stacked along a new first axis."""
    with open_build(file) as env:
        env.reset(0)
        actions = np.zeros((env.num_envs, sum(a.action_size for a in env.agents)), np.float32)
        steps = [env.step(actions) for _ in range(step_count + 6)]
    scored_steps = [step for step in steps if not step.unscored.any()][:step_count]
    return Step(*map(np.array, zip(*scored_steps, strict=True)))


def test_api_v1_inputs_match_mlagents_envs_recordings():
    parameters = api_v1.TRAINER_PARAMETERS | {"seed": 7, "num_areas": 1}
    side_channel = api_v1.encode_engine_configuration(real_time=False)
    continuous = AgentSpec("", 1, 2)
    discrete = AgentSpec("", 1, 5, discrete_branches=(2, 3))
    for name, unity_input in {
        "initialization": {"rl_initialization_input": parameters},
        "reset": {"rl_input": {"command": RESET_COMMAND, "side_channel": side_channel}},
        "continuous": {"rl_input": api_v1.make_rl_input([("B", continuous, [1, -0.5])])},
        "discrete": {"rl_input": api_v1.make_rl_input([("B", discrete, [1, 2])])},
    }.items():
        message = UnityMessageProto(header={"status": 200}, unity_input=unity_input)
        assert message.SerializeToString().hex() == RECORDINGS[name]


def test_api_v1_output_decodes_from_mlagents_envs_recording():
    output = UnityMessageProto.FromString(bytes.fromhex(RECORDINGS["output"])).unity_output
    [brain] = output.rl_initialization_output.brain_parameters
    [entry] = output.rl_output.agentInfos
    [info] = entry.value.value
    [observation] = info.observations
    assert output.rl_initialization_output.communication_version == "1.5.0"
    assert brain.brain_name == entry.key == "B"
    assert api_v1.get_action_sizes(brain) == (4, (2, 3))
    assert brain.vector_action_size_deprecated == [6]
    assert brain.vector_action_space_type_deprecated == 1
    assert (info.id, info.group_id, info.reward, info.group_reward) == (9, 3, 0.5, 2)
    assert [info.done, info.max_step_reached, *info.action_mask] == [True, True, False, True]
    assert [*observation.shape, *observation.float_data.data] == [2, 1, -1]


@pytest.mark.parametrize(
    ("scene", "area_count", "num_envs", "names", "is_competitive"),
    [
        ("Ball", 12, 12, ["Ball"], False),
        ("Pair", 6, 12, ["Pair"], True),
        ("Pair", 1, 1, ["Pair_team0", "Pair_team1"], True),
        ("Team", 4, 4, ["Team_0", "Team_1", "Team_2"], False),
        ("Team", 1, 1, ["Team_0", "Team_1", "Team_2"], False),
        ("Soccer", 3, 6, ["SoccerTwos_0", "SoccerTwos_1"], True),
    ],
)
def test_each_group_or_ungrouped_agent_is_one_env(
    tmp_path, scene, area_count, num_envs, names, is_competitive
):
    with open_build(write_scene(tmp_path, scene, area_count, decision_period=2)) as env:
        assert (env.num_envs, [agent.name for agent in env.agents]) == (num_envs, names)
        assert env.is_competitive == is_competitive
        assert len(make_sharing_groups(env.agents, None)) == 1


@pytest.mark.parametrize(
    ("scene", "area_count", "action_spec", "settings"),
    [
        ("Ball", 6, "continuous", FAST_LEARNING_SETTINGS),
        ("Pair", 3, "continuous", FAST_LEARNING_SETTINGS),
        ("Discrete", 6, "discrete", FAST_LEARNING_SETTINGS),
        ("Team", 6, "continuous", {"steps": 12_000}),
    ],
)
def test_training_reaches_90_percent_of_optimal_return(
    tmp_path, scene, area_count, action_spec, settings
):
    file = write_scene(tmp_path, scene, area_count, action_spec=action_spec)
    config = Config(env=f"unity:{file}", eval_episodes=12, final_episodes=48, **settings)
    summary = train(config, tmp_path / "run").summary
    optimal_return = 5 if scene == "Ball" else summary["policy_length"]
    assert summary["policy_score"] > 0.9 * optimal_return


def test_multi_area_run_resumes_evaluates_and_ignores_stats(tmp_path, capfd):
    train_build(write_scene(tmp_path, "Ball", 4, stats_count=20), steps=400)
    output = capfd.readouterr()
    assert output.err == "" and len(output.out.splitlines()) < 20
    assert "its critic sees only it" in output.out
    episodes = resume(tmp_path / "run", steps=1000).episodes
    assert episodes["steps"][-1] > 400 and len(set(episodes["length"])) > 3
    assert evaluate(tmp_path / "run", 9)["episodes"] == 9
    assert watch(tmp_path / "run", seconds=0.1) is None


def test_deprecated_discrete_actions_respect_masks(tmp_path):
    file = write_scene(tmp_path, "Discrete", 3, action_spec="deprecated discrete")
    assert train_build(file, steps=600).summary["updates"]  # The player asserts the masks.


@pytest.mark.parametrize("decision_period", [1, 3])
def test_disabled_agent_receives_later_group_rewards(tmp_path, decision_period):
    file = write_scene(tmp_path, "Scripted", 2, event="disable", decision_period=decision_period)
    steps = collect_steps(file, 12)
    assert_array_equal(steps.reward, 1)
    assert steps.active.all() and not steps.terminated.any()
    for flags in (steps.truncated[:, 0, 0], steps.truncated[:, 1, 2], steps.done[:, 0]):
        assert np.flatnonzero(flags).tolist() == [5, 11]


@pytest.mark.parametrize("options", [{}, {"agent_count": 2, "grouped": False}])
def test_end_episode_of_one_agent_does_not_affect_others(tmp_path, options):
    file = write_scene(tmp_path, "Scripted", event="end_episode", decision_period=2, **options)
    steps = collect_steps(file, 12)
    assert np.flatnonzero(steps.terminated[:, 0, 0]).tolist() == [1, 7]
    assert not steps.terminated[:, 0, 1].any() and steps.active.all()
    for flags in (steps.truncated[:, 0, 1], steps.done[:, 0]):
        assert np.flatnonzero(flags).tolist() == [5, 11]


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("agent_index", [0, 1, 2])
def test_agents_keep_slots_when_ids_and_order_change(tmp_path, agent_index, reload):
    options = {"event": "disable", "agent_index": agent_index, "reload": reload}
    steps = collect_steps(write_scene(tmp_path, "Scripted", 3, **options), 24)
    observed_numbers = steps.obs[steps.done][:, 1::2]
    assert_array_equal(observed_numbers, [[1, 2, 3]] * 12)


def test_soccer_twos_trains_as_competitive(tmp_path, capsys):
    """A policy that scores has a negative mean return, and the no-op policy has 0."""
    summary = train_build(write_scene(tmp_path, "Soccer", 2), steps=600, eval_every=200).summary
    output = capsys.readouterr().out
    assert "each critic sees only its own team" in output
    assert summary["idle_score"] == 0 and summary["random_score"] < 0
    assert summary["competitive"] and summary["policy_step"] == 600
    assert "better than" not in output


def test_episode_that_continues_through_reset_is_not_scored(tmp_path):
    file = write_group_scene(tmp_path, ["Team?team=0"] * 2, length=13)
    result = train_build(file)
    assert set(result.episodes["length"]) == set(result.episodes["score"]) == {13}
    assert {result.summary[f"{name}_score"] for name in ("random", "idle", "policy")} == {13}
    assert len(read_arrays(result.folder / "checkpoint.npz")["trainer.replay.action"]) == 120
    assert set(resume(result.folder, steps=240).episodes["score"]) == {13}
    assert evaluate(result.folder, 4)["score"] == 13


def test_asymmetric_teams_error_names_cause(tmp_path):
    behaviors = ["Striker?team=0", "Striker?team=0", "Goalie?team=1"]
    with pytest.raises(MaddpgError, match=r"Goalie and Striker \+ Striker \(asymmetric teams\)"):
        train_build(write_scene(tmp_path, "Soccer", 2, behaviors=behaviors))


@pytest.mark.parametrize("length", [5, 30], ids=["during discovery", "during training"])
def test_behavior_change_error_names_set_model(tmp_path, length):
    with pytest.raises(MaddpgError, match=r"between SmallWallJump and BigWallJump \(SetModel\)"):
        train_build(write_scene(tmp_path, "WallJump", 8, length=length))


@pytest.mark.parametrize(
    ("scene", "requested", "expected", "launch_count"),
    [
        ("Ball", None, 1, 1),
        ("Ball", 2, 2, 2),  # Two replicated agents are not one environment.
        ("Team", 5, 5, 2),
        ("Soccer", 2, 2, 1),  # Each area holds two environments.
        ("Soccer", 6, 6, 2),
        ("Soccer", 3, 2, 1),
        ("Pair", 4, 1, 1),  # Ungrouped agents could not be matched to their areas.
    ],
)
def test_num_envs_sets_replicator_area_count(tmp_path, scene, requested, expected, launch_count):
    file = write_scene(tmp_path, scene, replicator=True)
    with open_build(file, num_envs=requested) as env:
        assert env.num_envs == expected
    assert len(Path(f"{file}.launches").read_text().splitlines()) == launch_count


def test_replicated_run_resumes_with_same_num_envs(tmp_path):
    result = train_build(write_scene(tmp_path, "Soccer", replicator=True), courts=4)
    assert load_config(result).courts == 4
    assert resume(result.folder, steps=160).summary["steps"] == 160


def test_scene_without_replicator_rejects_other_num_envs(tmp_path):
    with pytest.raises(MaddpgError, match="--courts must be 3"):
        train_build(write_scene(tmp_path, "Ball", 3), courts=6)


def test_each_behavior_has_one_learner_and_plain_csv_column(tmp_path):
    behaviors = [*NUMBERED_BEHAVIORS, "My #3, B?team=0", "My #3, B?team=0"]
    run_directory = train_build(write_group_scene(tmp_path, behaviors)).folder
    keys = read_arrays(run_directory / "checkpoint.npz")
    assert len([key for key in keys if key.endswith(".actor.weights")]) == 3
    columns = np.genfromtxt(run_directory / "episodes.csv", delimiter=",", names=True).dtype.names
    assert columns[-4:] == ("return_Agent1", "return_Agent2", "return_My_3_B_2", "return_My_3_B_3")


def test_resume_keeps_learner_shared_by_numbered_behaviors(tmp_path, monkeypatch):
    """Before format 5, agents had no agent_type, so Agent1 and Agent2 shared a learner."""

    def make_untyped_spec(*args, **kwargs):
        return replace(AgentSpec(*args, **kwargs), agent_type="")

    with monkeypatch.context() as patch:
        patch.setattr(api_v1, "AgentSpec", make_untyped_spec)
        run_directory = train_build(write_group_scene(tmp_path, NUMBERED_BEHAVIORS)).folder
    assert resume(run_directory, steps=160).summary["steps"] == 160
    keys = read_arrays(run_directory / "checkpoint.npz")
    assert len([key for key in keys if key.endswith(".actor.weights")]) == 1
