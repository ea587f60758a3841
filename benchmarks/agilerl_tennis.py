"""AgileRL's MADDPG on `tennis_sim.parallel_env()`, for time_to_score.py.

The loop follows its `train_multi_agent_off_policy`, with the environments stepped in this process
and without evaluation or evolution. It gets every part of our Tennis defaults that it supports:
parameter sharing, scaled observations and rewards, layer normalization, random initial steps,
correlated noise and its schedule, the environment count, updates per episode, the replay size, the
batch size, the learning rates and their schedule, and tau. Its MADDPG has no n-step returns, action
penalty, weight decay or PopArt.
"""

import numpy as np
import torch
from agilerl.algorithms.maddpg import MADDPG
from agilerl.components.data import MultiAgentTransition, transition_to_tensordict
from agilerl.components.replay_buffer import ReplayBuffer

from maddpg_np.config import Config
from maddpg_np.defaults import TENNIS_DEFAULTS, EnvProperties, resolve_config
from tennis_sim import AGENTS, parallel_env

CONFIG = resolve_config(Config(), EnvProperties(TENNIS_DEFAULTS))
NUM_ENVS = CONFIG.courts
AGENT_IDS = {f"racket_{n}": name for n, name in enumerate(AGENTS)}  # One prefix shares networks.
OBS_MEAN = np.tile(np.float32([-7, -1, 0, 0, 0, 2, 0, 0]), 3)
OBS_STD = np.tile(np.float32([3, 1, 15, 4, 6, 2.5, 15, 4]), 3)
REWARD_SCALE = 3
# The closest to our critic's two hidden layers of 64. Its actor then has three.
NET_CONFIG = {
    "latent_dim": 64,
    "encoder_config": {"hidden_size": [64]},
    "head_config": {"hidden_size": [64]},
}


def stack_by_agent(dicts, mean=0, std=1):
    return {
        agent_id: (np.float32([each[name] for each in dicts]) - mean) / std
        for agent_id, name in AGENT_IDS.items()
    }


def create_agent(env):
    return MADDPG(
        [env.observation_space(name) for name in AGENTS],
        [env.action_space(name) for name in AGENTS],
        list(AGENT_IDS),
        net_config=NET_CONFIG,
        batch_size=CONFIG.batch_size,
        lr_actor=CONFIG.actor_lr,
        lr_critic=CONFIG.critic_lr,
        gamma=CONFIG.gamma,
        tau=CONFIG.tau,
    )


def set_learning_rates(agent, decay_factor):
    for wrapper, rate in [
        (agent.actor_optimizers, CONFIG.actor_lr),
        (agent.critic_optimizers, CONFIG.critic_lr),
    ]:
        for optimizer in wrapper.optimizer.values():
            for group in optimizer.param_groups:
                group["lr"] = decay_factor * rate


def train_agilerl(seed, eval_interval):
    """Yield a deterministic policy of joint observations after every `eval_interval` steps."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    envs = [parallel_env() for _ in range(NUM_ENVS)]
    agent = create_agent(envs[0])
    agent.set_training_mode(False)  # The noise is added below, so that it can follow our schedule.
    replay = ReplayBuffer(CONFIG.capacity)

    def act(joint_obs):
        rows = joint_obs.reshape(len(joint_obs), 2, -1)
        obs = {key: (rows[:, n] - OBS_MEAN) / OBS_STD for n, key in enumerate(AGENT_IDS)}
        actions, _ = agent.get_action(obs=obs)
        return np.hstack([actions[key] for key in AGENT_IDS]).astype(np.float32)

    observations = [env.reset(seed=NUM_ENVS * seed + i)[0] for i, env in enumerate(envs)]
    noise = np.zeros((NUM_ENVS, 4))
    for steps in range(NUM_ENVS, CONFIG.max_steps + 1, NUM_ENVS):
        decay_factor = 1 - steps / CONFIG.max_steps
        innovation = np.sqrt(1 - CONFIG.noise_memory**2) * rng.normal(size=noise.shape)
        noise = CONFIG.noise_memory * noise + innovation
        std = 1 if steps <= CONFIG.random_steps else CONFIG.noise * decay_factor**CONFIG.noise_decay
        joint_obs = np.float32([np.hstack([obs[name] for name in AGENTS]) for obs in observations])
        actions = np.clip(act(joint_obs) + std * noise, -1, 1).astype(np.float32).reshape(-1, 2, 2)
        results = [
            env.step(dict(zip(AGENTS, pair, strict=True)))
            for env, pair in zip(envs, actions, strict=True)
        ]
        next_observations, rewards, terminations, _, _ = zip(*results, strict=True)
        transition = MultiAgentTransition(
            obs=stack_by_agent(observations, OBS_MEAN, OBS_STD),
            action={key: actions[:, n] for n, key in enumerate(AGENT_IDS)},
            reward=stack_by_agent(rewards, 0, 1 / REWARD_SCALE),
            next_obs=stack_by_agent(next_observations, OBS_MEAN, OBS_STD),
            done=stack_by_agent(terminations),
        )
        transition = transition_to_tensordict(transition)
        transition.batch_size = torch.Size([NUM_ENVS])
        replay.add(transition)

        finished_count = sum(not env.agents for env in envs)
        observations = [
            obs if env.agents else env.reset()[0]
            for env, obs in zip(envs, next_observations, strict=True)
        ]
        if steps >= CONFIG.warmup_steps and finished_count:
            set_learning_rates(agent, decay_factor)
            for _ in range(round(CONFIG.updates_per_episode * finished_count)):
                agent.learn(replay.sample(agent.batch_size))
        if steps % eval_interval == 0:
            yield act
