"""Training in PettingZoo environments, and Tennis as a PettingZoo environment."""

import sys

import numpy as np
import pytest
from conftest import (
    ROOT,
    TINY_SETTINGS,
    TOY_ENVS,
    assert_runs_equal,
    get_replay_field,
    make_trained_trainer,
    run_cli,
)
from numpy.testing import assert_allclose, assert_array_equal
from pettingzoo.test import parallel_api_test, parallel_seed_test, render_test, state_test
from pettingzoo.utils import parallel_to_aec
from PIL import Image
from toy_envs import ToyEnv

import tennis_sim
from maddpg_np import Config, MaddpgError, evaluate, load_policy, train, watch
from maddpg_np.core.noise import ActionNoise
from maddpg_np.envs import open_env
from maddpg_np.evaluation.policy import Policy
from maddpg_np.storage.export import export_policy


def train_tiny(output_directory, env=TOY_ENVS, share=False, **env_args):
    config = Config(**TINY_SETTINGS, env=env, env_args=env_args, courts=4, share=share)
    return train(config, output_directory, quiet=True)


def test_actions_are_scaled_to_their_bounds():
    instance = ToyEnv(action_key="uneven")
    with open_env(Config(env=lambda: instance), 1) as env:
        env.reset(0)
        for output, expected in [(-1, [-4, 15, 0]), (0, [0, 37.5, 0.5]), (1, [4, 60, 1])]:
            env.step(np.full((1, 4), output, np.float32))
            assert instance.received["b"].tolist() == expected


def test_discrete_actions_are_sampled_by_probability_and_evaluated_greedily():
    trainer = make_trained_trainer(0, env_args={"action_key": "discrete"})
    maddpg, actor = trainer.maddpg, trainer.maddpg.learners[1].actor
    actor.weights[:] = 0
    actor.layers[-1].b.value[:] = np.log([0.1, 0.2, 0.7])
    noise = ActionNoise(maddpg.agents, 20_000, trainer.rng)
    actions = maddpg.act(np.zeros((20_000, 2), np.float32), noise.get_scaled_noise(0.3))
    sampled = actor.agent.unscale_action(actions[:, 1:])
    assert_allclose(np.bincount(sampled) / len(sampled), [0, 0.1, 0.2, 0.7], atol=0.01)
    assert Policy(export_policy(maddpg))({"b": [0.0]}) == {"b": 3}


def test_rewarded_discrete_action_is_learned(tmp_path):
    policy = load_policy(train_tiny(tmp_path, action_key="discrete").folder)
    assert [policy({"b": [t]})["b"] for t in range(3)] == [3, 3, 3]


@pytest.mark.parametrize(("key", "size"), [("matrix", 6), ("dict", 5), ("discrete", 3)])
def test_flattenable_observation_spaces_train(tmp_path, key, size):
    result = train_tiny(
        tmp_path, kind="ObservationSpaceEnv", observation_key=key, action_key="matrix"
    )
    assert result.summary["updates"] > 0
    agents = [actor.agent for actor in load_policy(tmp_path).actors]
    assert [(a.obs_size, a.action_size) for a in agents] == [(size, 1), (size, 6)]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"action_key": "unbounded"}, "b has the space Box.*finite bounds"),
        ({"action_key": "uneven", "share": True}, "--share .* a has .* b has"),
        ({"colour": 1}, "rejects an --env-arg.*colour"),
        ({"env": "pettingzoo:no_such_env"}, "no module no_such_env"),
        ({"env": "pettingzoo:no_such_env.py"}, "no file .*no_such_env.py"),
        ({"env": "pettingzoo:json"}, "json has no parallel_env"),
        ({"env": "pettingzoo:mpe/no_such-v1"}, "not a file.* regist"),
        ({"env": f"{TOY_ENVS}:Missing"}, "has no function or class Missing"),
        ({"env": f"{TOY_ENVS}:ObservationSpaceEnv"}, "needs an --env-arg.*observation_key"),
        ({"env": lambda: parallel_to_aec(tennis_sim.parallel_env())}, "aec_to_parallel"),
        ({"env": lambda: 3}, "must give a ParallelEnv or a gymnasium.Env, not int"),
        ({"env": "gymnasium:parking-v0"}, "parking.* gymnasium:MODULE:parking-v0"),
        ({"env": "gymnasium:Pendulum-v1", "colour": 1}, "rejects an --env-arg.*colour"),
        ({"env": lambda one=tennis_sim.parallel_env(): one}, "a new instance"),  # noqa: B008
    ],
)
def test_unsupported_env_is_rejected_before_any_file_is_written(tmp_path, args, cause):
    with pytest.raises(MaddpgError, match=cause):
        train_tiny(tmp_path / "run", **args)
    assert not (tmp_path / "run").exists()


def test_inactive_agent_gets_no_gradient():
    env_args = {"kind": "EarlyExitEnv", "length": 5}  # It asserts that b gets no later action.
    trainer = make_trained_trainer(5, n_step=1, gamma=0.5, env_args=env_args)
    replay, rng = trainer.replay, trainer.rng
    assert get_replay_field(replay, "active") == [[1, 1], [1, 1], [1, 0], [1, 0], [1, 0]]
    assert [a for a, _ in get_replay_field(replay, "discount")] == [0.5] * 5
    assert [b for _, b in get_replay_field(replay, "discount")][:2] == [0.5, 0]
    trainer.maddpg.update(replay.get_transitions(rng.integers(2, 5, 16)), 1, rng)
    has_gradient = [[x.actor.grads.any(), x.critic.grads.any()] for x in trainer.maddpg.learners]
    assert has_gradient == [[True, True], [False, False]]


@pytest.mark.parametrize("option", ["shuffle", "reuse"])
def test_dict_order_and_reused_arrays_do_not_affect_run(tmp_path, option):
    args = {"names": ["agent_2", "agent_10", "agent_1"], "action_key": "uneven"}
    assert_runs_equal(
        train_tiny(tmp_path / "plain", **args).folder,
        train_tiny(tmp_path / option, **args | {option: True}).folder,
    )


def test_dict_of_boxes_action_trains(tmp_path):
    assert (
        train_tiny(tmp_path, action_key="boxes").summary["updates"] > 0
    )  # step() checks each action.
    assert load_policy(tmp_path).actors[1].agent.high == (5, 5, 1, 1)


@pytest.mark.parametrize("name", ["broken.py", "broken"])
def test_import_error_keeps_its_traceback(tmp_path, name):
    (tmp_path / "broken.py").write_text("import missing_helper\n")
    with pytest.raises(ModuleNotFoundError, match="missing_helper") as error:
        train_tiny(tmp_path / "run", f"pettingzoo:{tmp_path / name}")
    assert error.traceback[-1].path == tmp_path / "broken.py"


@pytest.mark.parametrize("continuous", [True, False])
def test_particle_env_trains_evaluates_and_renders(tmp_path, continuous):
    env = "pettingzoo:mpe2.simple_speaker_listener_v4"
    result = train_tiny(tmp_path, env, continuous_actions=continuous)
    assert "rally_score" not in result.episodes
    returns = result.episodes["return_speaker_0"], result.episodes["return_listener_0"]
    assert_allclose(result.episodes["score"], np.mean(returns, axis=0))
    assert evaluate(tmp_path, 4)["length"] == 25
    assert Image.open(watch(tmp_path, tmp_path / "play.gif", seconds=1)).size == (700, 700)
    with pytest.raises(MaddpgError, match=r"policy has 3 observations and 3 .* but speaker_0"):
        evaluate(tmp_path, env_args={"continuous_actions": not continuous})


def test_agent_names_stay_text_in_the_csv(tmp_path):
    train_tiny(tmp_path, names=["=1+1", 'é,"x"'])
    header = (tmp_path / "episodes.csv").read_text("utf-8").splitlines()[0]
    assert header.endswith('score,return_=1+1,"return_é,""x"""')


def test_tennis_passes_pettingzoo_api_tests():
    parallel_api_test(tennis_sim.parallel_env(), num_cycles=1000)
    parallel_seed_test(tennis_sim.parallel_env)

    def make_aec_env(render_mode=None):
        return parallel_to_aec(tennis_sim.parallel_env(render_mode))

    render_test(make_aec_env)
    state_test(make_aec_env(), tennis_sim.parallel_env())


def test_tennis_state_concatenates_observations():
    env = tennis_sim.parallel_env()
    env.reset(seed=1)
    obs, *_ = env.step(dict.fromkeys(env.agents, (1, 1)))
    assert_array_equal(env.state(), np.hstack([obs["right"], obs["left"]]))


def test_tennis_reset_without_seed_is_random():
    starts = {tennis_sim.parallel_env().reset()[0]["left"].tobytes() for _ in range(5)}
    assert len(starts) == 5


def test_tennis_reset_matches_unity_build_and_renders():
    env = tennis_sim.parallel_env(render_mode="rgb_array")
    for seed, positions in [(0, [6.65278625, 6.46698570]), (None, [7.38993645, 6.70024681])]:
        obs, _ = env.reset(seed=seed)
        assert_allclose([-obs[agent][16] for agent in env.possible_agents], positions, rtol=1e-6)
    before, saved_obs = env.render(), obs["left"].copy()
    env.step(dict.fromkeys(env.agents, (1, 1)))
    assert before.dtype == np.uint8 and before.shape[2] == 3 and (env.render() != before).any()
    assert_array_equal(obs["left"], saved_obs)


def test_tennis_sim_imports_no_trainer_or_env_library():
    code = (
        "import sys, tennis_sim; print({'maddpg_np', 'pettingzoo', 'gymnasium'} & set(sys.modules))"
    )
    assert run_cli("-c", code, program=[sys.executable], cwd=ROOT).stdout == "set()\n"
