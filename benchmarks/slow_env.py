"""An environment that computes for 1 ms in each step, for the benchmark of worker processes."""

import time

import gymnasium
import numpy as np

STEP_SECONDS = 0.001


class SlowEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def sample_observation(self):
        self.observation = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        end_time = time.thread_time() + STEP_SECONDS
        while time.thread_time() < end_time:
            pass
        self.step_count += 1
        reward = -abs(float(action[0] - self.observation[0]))
        return self.sample_observation(), reward, False, self.step_count == 50, {}
