"""The simulator against the Unity build, and the compiled rollout against the plain one."""

import json
from itertools import pairwise

import numba
import numpy as np
import pytest
from conftest import SHARED, needs_shared
from numpy.testing import assert_allclose, assert_array_equal

from maddpg_np import MaddpgError, load_policy
from maddpg_np.envs.tennis import TennisEnv
from maddpg_np.evaluation.policy import Policy
from maddpg_np.evaluation.rollout import collect_episodes, evaluate_policy, generate_episodes
from tennis_sim import Courts, physics
from tennis_sim.env import pack_actor
from tennis_sim.physics import BALL, LEFT, RIGHT

RETREAT = [[-1, 0], [-1, 0]]


def make_court(resets=1, seed=0):
    sim = Courts([seed])
    for _ in range(resets):
        sim.reset()
    return sim


def step_court(sim, actions):
    """Return the observation that the build would send, the rewards, and the done flag."""
    _, rewards, terminated, truncated = sim.step([actions])
    return sim.observe()[0], rewards[0], terminated[0, 0] or truncated[0, 0]


def set_body(sim, body, x, y, vx=0.0, vy=0.0):
    for name, value in zip(("x", "y", "vx", "vy"), (x, y, vx, vy), strict=True):
        sim.state[name][0, body] = value


def set_racket(sim, racket, frame):
    set_body(sim, racket, physics.SIGN[racket] * frame[0], frame[1], vy=frame[3])


def set_rng_state(sim, draw_count):
    """Set the RNG to seed 0's state after `draw_count` draws."""
    sim.state["generator"] = Courts([0]).state["generator"]
    for _ in range(draw_count):
        physics.next_random_uint32(sim.state[0])


def run_episode(sim, actions):
    sim.reset()
    returns = np.zeros(2)
    for length, action in enumerate(actions, 1):
        _, rewards, done = step_court(sim, action)
        returns += rewards
        if done:
            return length, returns
    raise AssertionError("the episode is longer than `actions`")


def run_policy(act, num_envs, episodes_per_env):
    """Return the course scores, rally scores and lengths of each court's first episodes."""
    sim = Courts(range(1, num_envs + 1))
    obs, totals, results = sim.reset(), np.zeros((num_envs, 4)), [[] for _ in range(num_envs)]
    while min(map(len, results)) < episodes_per_env:
        _, rewards, terminated, truncated = sim.step(act(obs))
        totals += np.column_stack([rewards, rewards.max(axis=1), np.ones(num_envs)])
        done = (terminated | truncated)[:, 0]
        for i in np.flatnonzero(done):
            results[i].append((totals[i, :2].max(), *totals[i, 2:]))
        totals[done] = 0
        obs = sim.reset(done)
    return np.concatenate([episodes[:episodes_per_env] for episodes in results]).T


def read_recording(name):
    return json.loads((SHARED / "tennis" / "recordings" / f"{name}.json").read_text())


def test_rng_matches_unity_for_seed_0():
    state = Courts([0]).state[0]
    assert [physics.next_random_uint32(state), physics.next_random_uint32(state)] == [
        1900725526,
        1900725046,
    ]


def test_reset_spawns_rackets_and_advances_the_ball():
    assert_allclose(make_court(1).observe()[0, :, 16], [-6.65278625, -6.46698570], atol=1e-6)
    assert_allclose(make_court(1).observe()[0, LEFT, 20:22], [-6.83172083, 6], atol=1e-6)
    assert_allclose(
        make_court(4).observe()[0, RIGHT, [16, 21]], [-7.43639946, 5.97645617], atol=1e-6
    )


def test_jump_requires_an_action_above_threshold():
    obs, _, _ = step_court(make_court(), [[0, 0.5], [0, 0.51]])
    assert_allclose(obs[:, [17, 19]], [[-1.55886, -0.981], [-0.983164, 6.2152]], atol=1e-5)


def test_rackets_come_to_rest_on_floor_and_wall():
    sim = make_court()
    for _ in range(10):
        obs, _, _ = step_court(sim, RETREAT)
    assert_allclose(obs[:, 16:20], [[-10.8998, -1.8522, 0, 0]] * 2, atol=1e-4)


def test_unreturned_serve_is_lost_in_its_72nd_tick():
    sim = make_court()
    for _ in range(14):
        assert not step_court(sim, RETREAT)[2]
    _, rewards, done = step_court(sim, RETREAT)
    assert done
    assert_array_equal(rewards, [0, -0.01])
    assert sim.state["path"][0, :3, BALL, 1].tolist().index(6) == 1  # Served in tick 70 + 2.


def test_unreturned_serves_cycle_through_five_lengths():
    sim = make_court()
    assert [run_episode(sim, [RETREAT] * 20)[0] for _ in range(10)] == [15, 14, 14, 14, 14] * 2


def test_random_policy_score_matches_the_build():
    rng = np.random.default_rng(0)
    score, _, length = run_policy(lambda obs: rng.normal(size=(len(obs), 2, 2)), 200, 100)
    assert score.mean() == pytest.approx(0.0196, abs=0.0013)  # Three combined standard errors.
    assert np.mean(score < 1e-9) == pytest.approx(0.803, abs=0.012)
    assert length.mean() == pytest.approx(18.5, abs=0.3)


def test_crossing_rewards_hitter_and_wall_penalizes_left_racket():
    sim = make_court()
    set_body(sim, BALL, 1, 5, -9, 8)
    sim.state["marker"] = RIGHT
    assert_allclose(run_episode(sim, [[[1, 0], [1, 0]]] * 20)[1], [0.1, -0.01])


def test_net_hit_inside_the_plane_rewards_right_racket():
    sim = make_court()
    set_body(sim, BALL, 0.1, -0.6)
    sim.state["marker"] = LEFT
    assert_allclose(step_court(sim, RETREAT)[1], [0.1, -0.01])


def test_final_observation_precedes_respawn():
    sim = make_court()
    before, _, _ = step_court(sim, RETREAT)
    sim.state["ticks"] = 5000
    last, _, terminated, truncated = sim.step([RETREAT])
    assert truncated.all() and not terminated.any()
    assert_array_equal(last[0, :, :16], before[:, 8:])
    assert not sim.observe()[0, :, :16].any()
    assert_array_equal(sim.observe()[0, :, 20:22], last[0, :, 20:22])  # The ball keeps its state.


def test_court_is_independent_of_its_batch():
    actions = np.random.default_rng(0).normal(size=(200, 3, 2, 2))
    batch, single = Courts([5, 6, 7]), make_court(seed=6)
    batch.reset()
    for action in actions:
        assert_array_equal(batch.step(action)[0][1], single.step(action[1:2])[0][0])


def test_returned_observations_are_not_modified():
    sim = make_court(0)
    observations = [sim.reset(), sim.step([RETREAT])[0]]
    copies = [obs.copy() for obs in observations]
    run_episode(sim, [RETREAT] * 20)
    assert_array_equal(observations, copies)


@pytest.mark.parametrize(
    ("resets", "actions", "message"),
    [(1, [[0, 0]], "shape"), (1, [[0, np.nan], [0, 0]], "NaN"), (0, RETREAT, "reset")],
)
def test_invalid_step_raises_and_preserves_state(resets, actions, message):
    sim = make_court(resets)
    before = sim.state.tobytes()
    with pytest.raises(ValueError, match=message):
        sim.step([actions])
    assert sim.state.tobytes() == before


@needs_shared
@pytest.mark.parametrize("name", ["first_step", "second_reset_step", "fourth_reset"])
def test_first_observations_match_recording(name):
    recorded = read_recording(name)
    sim = make_court(recorded.get("resets_before"), recorded["seed"])
    if "actions" in recorded:
        step_court(sim, recorded["actions"])
    assert_allclose(sim.observe()[0], recorded["observation"], atol=1e-5)


@needs_shared
def test_resets_during_serve_match_recording():
    recorded = np.array(read_recording("reset_mid_fall")["observations"])
    sim = make_court()
    set_rng_state(sim, 64)
    set_body(
        sim, BALL, recorded[0, LEFT, 12], recorded[0, LEFT, 13] + 0.1962 * 3 * 0.02, vy=-0.1962 * 2
    )
    for obs in recorded:  # The first reset's tick moves the ball to the first recorded frame.
        sim.reset()
        actions = np.column_stack([obs[:, 18] / 30, obs[:, 19] > 0])
        assert_allclose(step_court(sim, actions)[0], obs, atol=1e-4)


@needs_shared
def test_right_racket_episode_matches_recording():
    recorded = read_recording("episode_row0")
    recorded_obs = np.array(recorded["observations"])
    sim = make_court()
    set_rng_state(sim, 10)
    sim.reset()
    set_body(sim, BALL, -recorded_obs[0, 20], recorded_obs[0, 21], vy=-0.1962 * 14)
    for k, action in enumerate(recorded["actions"], 1):
        obs, rewards, done = step_court(sim, [action, [-1, 0]])
        if k == 7:  # The other racket, whose actions are unknown, has hit the ball.
            vy = (recorded_obs[8, 21] - recorded_obs[7, 21]) / 0.1 + 0.1962 * 3
            set_body(sim, BALL, -recorded_obs[7, 20], recorded_obs[7, 21], -9, vy)
            sim.state["marker"] = LEFT
        else:
            assert_allclose(obs[RIGHT, 20:22], recorded_obs[k, 20:22], atol=1e-4)
        assert_allclose(
            obs[RIGHT, 16:20], recorded_obs[k, 16:20], atol=2e-3
        )  # Actions have four decimals.
        assert (rewards[RIGHT], done) == (0, k == 13)
    assert_allclose(obs[RIGHT], recorded_obs[-1], atol=1e-4)


@needs_shared
def test_frame_transitions_match_recording():
    def get_error(before, after, move):
        sim = make_court()
        set_racket(sim, LEFT, before)
        jump = after[3] > before[3] + 1
        return abs(step_court(sim, [[0, 0], [move, jump]])[0][LEFT, 16:20] - after[:4]).max()

    frames = np.reshape(read_recording("snapshots")["observations"], (-1, 3, 8))
    pairs = [(f[i], f[i + 1]) for f in frames for i in range(2) if f[i].any()]
    assert len(pairs) == 30
    for before, after in pairs:
        move = after[2] / 30
        if after[0] < -10.8 and abs(after[2]) < 1e-3:  # The wall hides the action, so fit it.
            for radius in (1, 1e-2, 1e-4):
                candidates = move + np.linspace(-radius, radius, 401)
                move = min(candidates, key=lambda m, b=before, a=after: get_error(b, a, m))
        assert get_error(before, after, move) < 1e-4


@needs_shared
def test_episode_lengths_match_recorded_training_run():
    recorded = read_recording("training_run")
    actions = {e["number"]: e["actions"] for e in recorded["episodes"]}
    sim = make_court()
    results = [run_episode(sim, actions.get(n, [RETREAT] * 20)) for n in range(1, 430)]
    assert [length for length, _ in results] == recorded["lengths"]
    assert_allclose(
        [returns.mean() for _, returns in results], recorded["mean_returns"], atol=0.0051
    )


@needs_shared
def test_recorded_long_rally_reaches_time_limit_and_maximum_score():
    recorded = read_recording("long_rally")
    start, sim = recorded["derived_start"], make_court()
    set_body(sim, LEFT, *start["racket_a"])
    set_body(sim, RIGHT, *start["racket_b"])
    set_body(sim, BALL, *start["ball"], *start["ball_velocity"])
    sim.state["marker"] = RIGHT
    _, rewards, done = zip(
        *(step_court(sim, action) for action in recorded["actions"]), strict=True
    )
    assert done == (False,) * 1000 + (True,)
    for row in (0, 1):
        reward_steps = np.flatnonzero(np.array(rewards)[:, row]) + 1
        assert reward_steps.tolist() == recorded[f"derived_reward_steps_row{row}"]
        assert 37 <= np.diff(reward_steps).mean() <= 38.5
    assert_allclose(np.sum(rewards, axis=0), [2.7, 2.6])
    assert np.max(rewards, axis=1).sum() == pytest.approx(5.3)


@needs_shared
@pytest.mark.parametrize("index", range(8))
def test_actors_trained_in_unity_match_reference_score(index):
    directory = SHARED / "tennis" / "policies"
    entry = json.loads((directory / "index.json").read_text())["policies"][index]
    arrays = dict(np.load(directory / f"{entry['name']}.npz"))
    negative_slope = {"relu": 0, "leaky_relu": 0.01}[entry["activation"]]

    def compute_action(x, row):
        name, layer = f"a{row}" if f"a{row}_w0" in arrays else "a0", 0
        while f"{name}_w{layer}" in arrays:
            x = np.maximum(x, negative_slope * x) if layer else x
            x = x @ arrays[f"{name}_w{layer}"] + arrays[f"{name}_b{layer}"]
            layer += 1
        return np.tanh(x)

    score, _, _ = run_policy(
        lambda obs: np.stack([compute_action(obs[:, r], r) for r in (0, 1)], axis=1), 20, 10
    )
    error = np.hypot(score.std(ddof=1) / len(score) ** 0.5, entry["reference"]["se"])
    assert abs(score.mean() - entry["reference"]["mean"]) < 3 * error


@numba.njit
def call_compute_action(parameters, sizes, obs, activations, action):
    physics.compute_action(parameters, sizes, obs, activations, action)


def make_random_policy(*hidden_sizes_by_actor):
    rng = np.random.default_rng(0)
    arrays = {}
    for actor, hidden_sizes in enumerate(hidden_sizes_by_actor):
        for layer, shape in enumerate(pairwise([24, *hidden_sizes, 2])):
            arrays[f"a{actor}_w{layer}"] = rng.normal(size=shape) / shape[0]
            arrays[f"a{actor}_b{layer}"] = rng.normal(size=shape[1])
    return Policy(arrays)


def assert_rollouts_equal(policy, episode_count):
    """Step TennisEnv with the compiled actor, which is compared with Policy.act at every step.

    Rounding differences grow chaotically, so whole episodes are equal only for equal actions.
    """
    actors = [
        pack_actor([(layer.w.value, layer.b.value) for layer in actor.layers])
        for actor in (policy.actors[0], policy.actors[-1])
    ]
    activations = np.empty((8, 512), np.float32)

    def act(obs):
        actions = np.empty((2, 2), np.float32)
        for actor, racket_obs, action in zip(actors, obs.reshape(2, 24), actions, strict=True):
            call_compute_action(*actor, racket_obs, activations, action)
        assert abs(actions.ravel() - policy.act(obs)).max() < 1e-4
        return actions.reshape(1, 4)

    env = TennisEnv(1)
    expected = collect_episodes(generate_episodes(act, env, 3), env, episode_count)
    np.testing.assert_equal(evaluate_policy(policy, TennisEnv(16), episode_count, 3), expected)
    return expected


@pytest.mark.parametrize("hidden_sizes", [[(32, 32)], [()], [(5,), (40, 7, 19)]])
def test_compiled_rollout_equals_plain_rollout(hidden_sizes):
    assert_rollouts_equal(make_random_policy(*hidden_sizes), 40)


@needs_shared
def test_compiled_rollout_equals_plain_rollout_across_truncations():
    policy = load_policy(SHARED / "tennis" / "policies" / "ramanpreet9.npz")
    assert 1001 in assert_rollouts_equal(policy, 4)["length"][:-1]


def test_compiled_rollout_rejects_nan_action():
    weights = np.full((24, 2), 3e38)  # The products overflow to infinities of both signs.
    policy = Policy({"a0_w0": weights, "a0_b0": np.zeros(2)})
    with pytest.raises(MaddpgError, match="an action is NaN"):
        evaluate_policy(policy, TennisEnv(1), 1, 0)
