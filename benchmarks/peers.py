"""The same update in our code, PyTorch and JAX. Prints their times as JSON.

measure.py runs this in the peers' virtual environment. Both baselines get our optimizations: each
transition serves both agents, and one pass through the critic's trunk serves both losses. Unlike
ours, they do not normalize, or track the norm of dQ/da for the action penalty.
"""

import json
import time
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from maddpg_np.config import Config
from maddpg_np.core.environment import make_slices
from maddpg_np.core.layers import LAYER_NORM_EPSILON
from maddpg_np.core.maddpg import Maddpg
from maddpg_np.core.replay import ReplayBuffer, Transitions, get_field_sizes
from maddpg_np.defaults import TENNIS_DEFAULTS, EnvProperties, resolve_config
from maddpg_np.envs.tennis import TENNIS_AGENTS

NETWORKS = "critic", "actor"
ACTION_GRADIENT_NORM = 0.1
REPLAY_SIZE = 60_000
PARAMETER_NAMES = "w1", "b1", "w2", "b2", "w3", "b3", "w_action"
FIELDS = dict(zip(Transitions._fields, make_slices(get_field_sizes(TENNIS_AGENTS)), strict=True))
SIZES = [  # Hidden widths, batch size, and updates per timing.
    ((4, 4), 4, 300),
    ((64, 64), 128, 300),
    ((256, 128), 256, 50),
    ((400, 300), 512, 10),
]


def create_inputs(hidden, batch_size):
    """Return the config, our learners, and a row for each of REPLAY_SIZE random transitions."""
    user_config = Config(hidden=hidden, batch_size=batch_size, replay_size=REPLAY_SIZE)
    config = resolve_config(user_config, EnvProperties(TENNIS_DEFAULTS))
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((REPLAY_SIZE, FIELDS["next_obs"].stop), np.float32)
    rows[:, FIELDS["discount"]] = 0.96
    rows[:, FIELDS["active"]] = 1
    return config, Maddpg(config, TENNIS_AGENTS, rng), rows


def copy_networks(maddpg, convert):
    networks = {}
    for name in NETWORKS:
        parameters = getattr(maddpg.learners[0], name).parameters().values()
        values = [convert(parameter.value.copy()) for parameter in parameters]
        networks[name] = dict(zip(PARAMETER_NAMES, values, strict=False))
    return networks


def make_column_tables():
    """For each input of the update, return each agent's columns in a row."""
    own = {name: np.r_[columns].reshape(2, -1) for name, columns in FIELDS.items()}
    other = {name: columns[::-1] for name, columns in own.items()}
    return own | {
        "context": np.hstack([own["obs"], other["obs"], other["action"]]),
        "next_joint_obs": np.hstack([own["next_obs"], other["next_obs"]]),
    }


def compute_total_loss(operations, config, columns, networks, targets, batch):
    """Return the sum of both losses in either library. Each reaches only its own network."""
    xp, linear, relu, layer_norm, stop_gradient = operations

    def select(name):
        return batch[:, columns[name]].reshape(2 * len(batch), -1)

    def run_trunk(p, x):
        return linear(relu(linear(x, p["w1"], p["b1"])), p["w2"], p["b2"])

    def run_actor(p, obs):
        return linear(relu(run_trunk(p, obs)), p["w3"], p["b3"])

    def run_head(p, z, action):
        hidden = relu(linear(config.action_scale * action, p["w_action"], z))
        return linear(layer_norm(hidden), p["w3"], p["b3"])

    next_action = xp.tanh(run_actor(targets["actor"], select("next_obs")))
    next_other_action = xp.flip(next_action.reshape(-1, 2, 2), (1,)).reshape(-1, 2)
    next_context = xp.concatenate([select("next_joint_obs"), next_other_action], 1)
    next_q = run_head(targets["critic"], run_trunk(targets["critic"], next_context), next_action)
    y = select("reward") + select("discount") * next_q

    z = run_trunk(networks["critic"], select("context"))
    critic_loss = ((run_head(networks["critic"], z, select("action")) - y) ** 2).mean()

    u = run_actor(networks["actor"], select("obs"))
    frozen_critic = {name: stop_gradient(value) for name, value in networks["critic"].items()}
    q = run_head(frozen_critic, stop_gradient(z), xp.tanh(u))
    return critic_loss + config.action_penalty * ACTION_GRADIENT_NORM * (u**2).mean() - q.mean()


def make_torch_updates(config, maddpg, rows):
    """Return a function that makes `count` updates and returns the weights."""
    import torch

    torch.set_num_threads(1)
    networks = copy_networks(maddpg, torch.from_numpy)
    targets = copy_networks(maddpg, torch.from_numpy)
    columns = {name: torch.from_numpy(table.copy()) for name, table in make_column_tables().items()}
    rows = torch.from_numpy(rows)
    weights = [value.requires_grad_() for name in NETWORKS for value in networks[name].values()]
    target_weights = [value for name in NETWORKS for value in targets[name].values()]
    groups = [{"params": networks[n].values(), "lr": getattr(config, f"{n}_lr")} for n in NETWORKS]
    optimizer = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)
    layer_norm = torch.nn.LayerNorm(config.hidden[-1], LAYER_NORM_EPSILON, elementwise_affine=False)
    operations = torch, lambda x, w, b: torch.addmm(b, x, w), torch.relu, layer_norm, torch.detach

    def run_updates(count, indices=None):
        if indices is None:
            indices = torch.randint(len(rows), (count, config.batch_size // 2))
        for sample in indices:
            optimizer.zero_grad()
            compute_total_loss(
                operations, config, columns, networks, targets, rows[sample]
            ).backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(target_weights, weights, config.tau)
        return {n: {key: v.detach().numpy() for key, v in networks[n].items()} for n in NETWORKS}

    return run_updates


def make_jax_updates(config, maddpg, rows):
    import jax
    import jax.numpy as jnp

    tree_map = jax.tree.map
    networks = copy_networks(maddpg, jnp.asarray)
    zeros = tree_map(jnp.zeros_like, networks)
    state = networks, networks, zeros, zeros, 0.0
    rows = jnp.asarray(rows)
    layer_norm = partial(jax.nn.standardize, epsilon=LAYER_NORM_EPSILON)
    operations = jnp, lambda x, w, b: x @ w + b, jax.nn.relu, layer_norm, jax.lax.stop_gradient
    compute_gradients = jax.grad(
        partial(compute_total_loss, operations, config, make_column_tables())
    )

    @jax.jit
    def scan_updates(state, rows, indices):
        def update(state, sample):
            networks, targets, first_moment, second_moment, t = state
            t += 1
            grads = compute_gradients(networks, targets, rows[sample])
            first_moment = tree_map(lambda m, g: 0.9 * m + 0.1 * g, first_moment, grads)
            second_moment = tree_map(lambda v, g: 0.999 * v + 0.001 * g * g, second_moment, grads)

            def apply_adam(learning_rate, w, m, v):
                step = m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8)
                return w - learning_rate * (step + config.weight_decay * w)

            networks = {
                name: tree_map(
                    partial(apply_adam, getattr(config, f"{name}_lr")),
                    networks[name],
                    first_moment[name],
                    second_moment[name],
                )
                for name in NETWORKS
            }
            targets = tree_map(lambda old, w: old + config.tau * (w - old), targets, networks)
            return (networks, targets, first_moment, second_moment, t), None

        return jax.lax.scan(update, state, indices)[0]

    rng = np.random.default_rng(0)

    def run_updates(count, indices=None):
        nonlocal state
        if indices is None:
            indices = rng.integers(len(rows), size=(count, config.batch_size // 2))
        state = jax.block_until_ready(scan_updates(state, rows, indices))
        return state[0]

    return run_updates


def make_our_updates(config, maddpg, rows):
    rng = np.random.default_rng(0)
    replay = ReplayBuffer(TENNIS_AGENTS, config)
    fields = {name: rows[:, columns] for name, columns in FIELDS.items()}
    state = fields | {
        "added": len(rows),
        "observation_count": 2 * len(rows),
        "observations": np.vstack([fields["obs"], fields["next_obs"]]),
        "obs": np.arange(len(rows)),
        "next_obs": len(rows) + np.arange(len(rows)),
    }
    replay.load_state_dict(replay.state_dict() | state)

    def run_updates(count):
        for _ in range(count):
            maddpg.update(replay.sample(config.batch_size // 2, rng), 1, rng)

    return run_updates


def make_matrix_products(config, maddpg, rows):
    """Only the 14 wide matrix products of an update, each an np.dot into an existing array."""
    batch_size = config.batch_size
    first, second = config.hidden
    calls = []
    for index, (inputs, outputs) in enumerate([(24, first), (50, first), *[(first, second)] * 2]):
        x, dx = np.ones((2, batch_size, inputs), np.float32)
        w, dw = np.ones((2, inputs, outputs), np.float32)
        y = np.ones((batch_size, outputs), np.float32)
        calls += [(x, w, y), (x, w, y), (x.T, y, dw)]  # Target, live, and the weight gradient.
        if index >= 2:  # Only layer 2 computes an input gradient.
            calls.append((y, w.T, dx))

    def run_products(count):
        for a, b, out in calls * count:
            a.dot(b, out=out)

    return run_products


def compute_relative_difference(make_updates):
    """Return the largest |their weights - ours| / |our change| after five identical updates."""
    config, maddpg, rows = create_inputs((64, 64), 128)
    [learner] = maddpg.learners
    vars(learner.value_normalizer).update(scale=1.0, batch_count=1, update=lambda *_: None)
    indices = np.random.default_rng(1).integers(len(rows), size=(5, 64))
    initial = copy_networks(maddpg, np.asarray)
    theirs = make_updates(config, maddpg, rows)(5, indices)
    for sample in indices:
        learner.action_gradient_norm = ACTION_GRADIENT_NORM
        transitions = Transitions(*(rows[sample][:, columns] for columns in FIELDS.values()))
        maddpg.update(transitions, 1, np.random.default_rng(0))
    return max(
        float(np.linalg.norm(theirs[name][key] - ours) / np.linalg.norm(ours - initial[name][key]))
        for name, network in copy_networks(maddpg, np.asarray).items()
        for key, ours in network.items()
    )


def count_flops(hidden, batch_size):
    """Count the operations in the matrix products that one update requires."""
    first, second = hidden
    actor = 24 * first + first * second + 2 * second
    critic = 50 * first + first * second + 3 * second
    return 2 * batch_size * (3 * actor + 3 * critic + 2 * first * second + 10 * second)


def measure_best_times(functions, count):
    """Return each function's best seconds per item. They alternate, to get equal conditions."""
    times = {name: [] for name in functions}
    for _ in range(8):
        for name, function in functions.items():
            start_time = time.perf_counter()
            function(count)
            times[name].append((time.perf_counter() - start_time) / count)
    return {name: min(each) for name, each in times.items()}


if __name__ == "__main__":
    threadpool_limits(1)
    matrix = np.ones((1024, 1024), np.float32)
    [product_seconds] = measure_best_times({"peak": lambda _: matrix @ matrix}, 1).values()
    results = {"peak_flops": 2 * 1024**3 / product_seconds, "times": {}}
    factories = {
        "ours": make_our_updates,
        "products": make_matrix_products,
        "jax": make_jax_updates,
        "torch": make_torch_updates,
    }
    for hidden, batch_size, count in SIZES:
        functions = {
            name: make(*create_inputs(hidden, batch_size)) for name, make in factories.items()
        }
        times = measure_best_times(functions, count) | {"flops": count_flops(hidden, batch_size)}
        results["times"][f"{hidden[0]} {hidden[1]}, {batch_size}"] = times
    results["differences"] = [compute_relative_difference(factories[n]) for n in ("jax", "torch")]
    print(json.dumps(results))
