"""Seconds from process start until a deterministic evaluation reaches a score. Prints JSON.

    python benchmarks/time_to_score.py tennis ours|agilerl TIMEOUT SEED
    python benchmarks/time_to_score.py lander ours|sbx TIMEOUT SEED

Both libraries get the same evaluation at the same interval, and its time is not counted.
"""

import json
import sys
import time

START_TIME = time.perf_counter()

import numpy as np  # noqa: E402

LANDER = "LunarLanderContinuous-v3"
EVAL_EPISODES = 10


def train_ours(env_name, seed, eval_interval):
    """Yield a deterministic policy of joint observations after every `eval_interval` steps."""
    from maddpg_np import Config
    from maddpg_np.training.train import create_run

    with create_run(Config(env=env_name, seed=seed, workers=0)) as run:
        for _ in run.trainer.train(run.env.step):
            if run.trainer.steps % eval_interval == 0:
                yield run.trainer.maddpg.act
            if run.trainer.progress >= 1:
                return


def train_sbx(seed, eval_interval):
    """SAC with our widths, batch size, actor learning rate, tau, n-step and steps per update."""
    from sbx import SAC
    from stable_baselines3.common.env_util import make_vec_env

    from maddpg_np.defaults import DEFAULTS

    # By default it enables rendering, and the lander's exhaust particles then slow Box2D down.
    env = make_vec_env(LANDER, 16, seed, env_kwargs={"render_mode": None})
    agent = SAC(
        "MlpPolicy",
        env,
        learning_rate=DEFAULTS["actor_lr"],
        batch_size=128,
        n_steps=3,
        learning_starts=DEFAULTS["warmup_steps"],
        train_freq=4,
        gradient_steps=8,  # These run in one compiled call.
        tau=DEFAULTS["tau"],
        seed=seed,
        policy_kwargs={"net_arch": list(DEFAULTS["hidden"])},
    )
    while True:
        agent.learn(eval_interval, reset_num_timesteps=False)
        yield lambda obs: agent.predict(obs, deterministic=True)[0]


def train_agilerl(seed, eval_interval):
    import agilerl_tennis

    yield from agilerl_tennis.train_agilerl(seed, eval_interval)


def evaluate_tennis(act):
    """Return the mean course score of the first two episodes on each of five courts."""
    from tennis_sim import Courts

    court_count = EVAL_EPISODES // 2
    courts = Courts(range(1, 1 + court_count))
    obs = courts.reset()
    returns = np.zeros((court_count, 2))
    scores = [[] for _ in range(court_count)]
    while min(map(len, scores)) < 2:
        actions = act(obs.reshape(court_count, -1)).reshape(court_count, 2, 2)
        _, rewards, terminated, truncated = courts.step(actions)
        returns += rewards
        done = (terminated | truncated)[:, 0]
        for index in np.flatnonzero(done):
            scores[index].append(returns[index].max())
        returns[done] = 0
        obs = courts.reset(done)
    return np.mean([each[:2] for each in scores])


def evaluate_lander(act):
    import gymnasium

    env = gymnasium.make(LANDER)
    total = 0.0
    for episode in range(EVAL_EPISODES):
        obs, _ = env.reset(seed=episode)
        done = False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(np.asarray(act(obs[None])[0]))
            total += reward
            done = terminated or truncated
    return total / EVAL_EPISODES


BENCHMARKS = {  # Our name of the environment, the evaluation, its interval, and the score to reach.
    "tennis": ("tennis", evaluate_tennis, 8000, 2.0),
    "lander": (f"gymnasium:{LANDER}", evaluate_lander, 10_000, 200),
}


def measure_time_to_score(benchmark, library, timeout, seed):
    env_name, evaluate, interval, threshold = BENCHMARKS[benchmark]
    policies = {
        "ours": train_ours(env_name, seed, interval),
        "sbx": train_sbx(seed, interval),
        "agilerl": train_agilerl(seed, interval),
    }[library]
    eval_seconds = 0.0
    scores = []
    for act in policies:
        seconds = time.perf_counter() - START_TIME - eval_seconds
        scores.append(float(evaluate(act)))
        eval_seconds = time.perf_counter() - START_TIME - seconds
        if scores[-1] >= threshold or seconds > timeout:
            break
    return {
        "seconds": seconds,
        "steps": len(scores) * interval,
        "reached": scores[-1] >= threshold,
        "best_score": max(scores),
    }


if __name__ == "__main__":
    benchmark, library, timeout, seed = sys.argv[1:]
    print(json.dumps(measure_time_to_score(benchmark, library, float(timeout), int(seed))))
