"""The ablation in docs/results.md: each arm reverts one of the Tennis defaults.

    python benchmarks/ablation.py [OUTPUT_DIRECTORY]

The runs are kept in the directory, runs/ablation by default, so an interrupted study resumes.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from maddpg_np import Config, compare

ARMS = {
    "defaults": {},
    "updates per step": {"update_every": 48},  # About the same total number of updates.
    "replay 60,000": {"replay_size": 60_000},
    "decaying penalty": {"penalty_decay": 2},
    "linear noise decay": {"noise_decay": 1},
    "action scale 1": {"action_scale": 1},
}

if __name__ == "__main__":
    configs = {name: Config(seed=540, **settings) for name, settings in ARMS.items()}
    compare(configs, seeds=16, out=sys.argv[1] if sys.argv[1:] else "runs/ablation")
