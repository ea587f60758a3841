"""Convert a run's actor and critic to PyTorch checkpoints, as the Udacity course requires.

    pip install torch
    python examples/to_pytorch.py RUN [--agent N]

It writes checkpoint_actor.pth and checkpoint_critic.pth into the run directory. For an agent N
other than 0, the names are checkpoint_actor_N.pth and checkpoint_critic_N.pth. Submit this file
with them: they are the state dicts of `Actor` and `Critic`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch


def build_linear_layers(arrays, prefix):
    layers = torch.nn.ModuleList()
    while f"{prefix}_w{len(layers)}" in arrays:
        w, b = (torch.tensor(arrays[f"{prefix}_{part}{len(layers)}"]) for part in "wb")
        layers.append(torch.nn.Linear(*w.shape))
        layers[-1].load_state_dict({"weight": w.T, "bias": b})
    return layers


class Actor(torch.nn.Module):
    """Maps one agent's flat observation to its continuous action, in the environment's units."""

    def __init__(self, arrays, agent=0):
        super().__init__()
        prefix = f"a{agent}" if "a1_w0" in arrays else "a0"
        self.layers = build_linear_layers(arrays, prefix)
        self.register_buffer("low", torch.tensor(arrays.get(f"{prefix}_low", -1)).float())
        self.register_buffer("high", torch.tensor(arrays.get(f"{prefix}_high", 1)).float())

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return self.low + (self.high - self.low) * (self.layers[-1](x).tanh() + 1) / 2


class Critic(torch.nn.Module):
    """Maps the concatenated observations and actions of all agents to one agent's Q-value."""

    def __init__(self, arrays, agent=0):
        super().__init__()
        self.layers = build_linear_layers(arrays, f"c{agent}")
        self.norm = torch.nn.Identity()
        if epsilon := float(arrays.get("layer_norm", 0)):
            width = self.layers[-1].in_features
            self.norm = torch.nn.LayerNorm(width, epsilon, elementwise_affine=False)

    def forward(self, all_observations, all_actions, own_action):
        x = self.layers[0](torch.cat([all_observations, all_actions], -1)).relu()
        x = torch.cat([x, own_action], -1)
        for layer in self.layers[1:-1]:
            x = layer(x).relu()
        return self.layers[-1](self.norm(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="a run directory")
    parser.add_argument("--agent", type=int, default=0, help="the agent's index (default: 0)")
    arguments = parser.parse_args()
    run_directory, agent = arguments.run, arguments.agent
    try:
        policy = np.load(run_directory / "policy.npz")
        critic = np.load(run_directory / "critic.npz")
    except OSError as error:
        parser.exit(1, f"error: {error}\n")
    if f"c{agent}_w0" not in critic:
        parser.exit(1, f"error: critic.npz has no complete critic for --agent {agent}\n")
    if f"a{agent}_start" in policy:
        parser.exit(1, "error: the actor is discrete; `python run.py export` converts it to ONNX\n")
    suffix = f"_{agent}" if agent else ""
    for name, module in {"actor": Actor(policy, agent), "critic": Critic(critic, agent)}.items():
        path = run_directory / f"checkpoint_{name}{suffix}.pth"
        path.unlink(missing_ok=True)  # never write through a symbolic link
        torch.save(module.state_dict(), path)
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
