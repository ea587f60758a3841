"""`gradcheck`: compares the gradients of the real update with central finite differences.

It inspects the learners' attributes, so it also finds the parameters and the state that a reader
has added but not listed in `parameters()` or `state_dict()`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator, default_rng

from .config import SETTINGS, VARIANTS, Config
from .core.adam import Adam
from .core.batch import Batch
from .core.environment import AgentSpec, make_slices
from .core.layers import Parameter
from .core.learner import Learner
from .core.maddpg import Maddpg
from .core.networks import Actor, Network
from .core.replay import Transitions, get_field_sizes
from .defaults import EnvProperties, resolve_config
from .errors import MaddpgError
from .values import AUTO, Settings, to_flag_name

FINITE_DIFFERENCE_STEP = 1e-6
TOLERANCE = 1e-5
DIRECTION_COUNT = 4  # Random directions in which each parameter is perturbed.
UPDATE_COUNT = 7  # A prime, so that a reader's periodic counter is not back at its initial value.
# All sizes differ, so that a wrong transpose or slice cannot pass.
ROW_COUNT = 23
WIDTHS = 7, 6, 9, 10, 11, 12, 13, 14
CASES = {
    "separate": [AgentSpec("a", 3, 1), AgentSpec("b", 5, 4), AgentSpec("c", 2, 2)],
    "shared": [AgentSpec(f"a_{n}", 5, 2) for n in range(3)],
    "discrete": [
        AgentSpec("a", 3, 4, discrete_branches=(4,), start=(0,)),
        AgentSpec("b", 4, 2),
        AgentSpec("c", 8, 5, discrete_branches=(2, 3), start=(0, 1), masked=True),
    ],
}


class NamedParameter(NamedTuple):
    name: str
    loss: str  # The field of Losses that `grad` is the gradient of.
    value: np.ndarray
    grad: np.ndarray


def walk_attributes(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `value` and everything in its attributes, lists and dicts, with dotted paths."""
    yield path, value
    children: Any = ()
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    elif hasattr(value, "__dict__") and not isinstance(value, Config | AgentSpec | type):
        children = vars(value).items()
    for key, child in children:
        yield from walk_attributes(child, f"{path}.{key}" if path else str(key))


def find_instances(expected_type: type, root: Any) -> dict[str, Any]:
    """Return each instance under `root` once, by the first path that reaches it."""
    first_paths: dict[int, tuple[str, Any]] = {}
    for path, value in walk_attributes(root):
        if isinstance(value, expected_type):
            first_paths.setdefault(id(value), (path, value))
    return dict(first_paths.values())


def find_optimized_parameters(learner: Learner) -> Iterator[NamedParameter]:
    """Yield what each optimizer updates. Everything but an actor is trained on the critic loss."""
    networks = {
        id(net.weights): (name, net) for name, net in find_instances(Network, learner).items()
    }
    for optimizer_name, optimizer in find_instances(Adam, learner).items():
        if id(optimizer.weights) not in networks:
            yield NamedParameter(optimizer_name, "critic", optimizer.weights, optimizer.grads)
            continue
        network_name, network = networks[id(optimizer.weights)]
        loss = "actor" if isinstance(network, Actor) else "critic"
        for name, parameter in find_instances(Parameter, network).items():
            if parameter not in network.parameters().values():
                raise MaddpgError(
                    f"{network_name}.{name} is missing from parameters(), "
                    "so it is never trained or saved"
                )
            yield NamedParameter(f"{network_name}.{name}", loss, parameter.value, parameter.grad)


def compute_relative_error(
    learner: Learner, batch: Batch, parameter: NamedParameter, rng: Generator
) -> float:
    """Return the error of the directional derivatives, or infinity if the loss does not change."""
    td_targets = learner.compute_td_targets(batch)
    original = parameter.value.copy()

    def compute_loss(perturbation: np.ndarray | float) -> float:
        parameter.value[...] = original + perturbation
        losses = learner.compute_losses(batch, td_targets, 1, default_rng(1))  # Fixed samples.
        return getattr(losses, parameter.loss)

    perturbations = FINITE_DIFFERENCE_STEP * rng.normal(size=(DIRECTION_COUNT, *original.shape))
    numerical = np.array([(compute_loss(d) - compute_loss(-d)) / 2 for d in perturbations])
    compute_loss(0)
    analytic = np.array([np.sum(parameter.grad * d) for d in perturbations])
    if not numerical.any():
        return np.inf
    norm = np.linalg.norm
    error = norm(numerical - analytic) / (norm(numerical) + norm(analytic))
    return float(np.nan_to_num(error, nan=1))


def make_random_transitions(agents: Sequence[AgentSpec], rng: Generator) -> Transitions:
    sample = Transitions(*[rng.normal(1, 2, (ROW_COUNT, size)) for size in get_field_sizes(agents)])
    sample.active[:] = rng.random(sample.active.shape) < 0.8
    obs_slices = make_slices(agent.obs_size for agent in agents)
    for agent, columns in zip(agents, obs_slices, strict=True):
        if agent.masked:
            for obs in (sample.obs, sample.next_obs):
                obs[:, columns][:, agent.action_mask_slice] = 1
                obs[::2, columns.stop - 1] = 0  # Half of the rows forbid the last action.
    return sample


def find_different_attributes(first: Maddpg, second: Maddpg) -> list[str]:
    """Return the paths of the numbers and arrays that both have, but with different values."""
    second_values = dict(walk_attributes(second))
    return [
        path
        for path, value in walk_attributes(first)
        if isinstance(value, int | float | np.generic | np.ndarray)
        and not path.endswith(("grad", "grads"))
        and not np.array_equal(value, second_values.get(path, value))
    ]


def check_state_dict(trained: Maddpg, restored: Maddpg, sample: Transitions) -> None:
    """Check that `restored`, given the state of `trained`, continues training identically."""
    restored.load_state_dict(trained.state_dict())
    not_restored = find_different_attributes(trained, restored)
    for maddpg, seed in product((trained, restored), range(3)):
        maddpg.update(sample, 1, default_rng(seed))
    if diverged := find_different_attributes(trained, restored):
        # An attribute that every update overwrites is not restored either, but does not diverge.
        causes = [path for path in not_restored if path in diverged] or not_restored or diverged
        raise MaddpgError(
            f"training changes {causes[0]}, but state_dict() and load_state_dict() omit it"
        )


def check_gradients(config: Config, case: str) -> dict[str, float]:
    """Return each parameter's largest relative error over the learners."""
    rng = default_rng(0)
    agents = CASES[case]
    config = replace(config, hidden=WIDTHS[: len(config.hidden)], share=None)
    if config.actor_hidden:
        config = replace(config, actor_hidden=WIDTHS[: len(config.actor_hidden)])
    maddpg = Maddpg(config, agents, rng, np.float64)
    sample = make_random_transitions(agents, rng)
    maddpg.normalizer.update(sample.obs, sample.active > 0)
    maddpg.normalizer.refit()
    for _ in range(UPDATE_COUNT):
        maddpg.update(sample, 1, rng)
    check_state_dict(maddpg, Maddpg(config, agents, rng, np.float64), sample)

    for network in find_instances(Network, maddpg).values():
        network.weights[:] = rng.normal(0, 0.4, len(network.weights))
    errors: dict[str, float] = {}
    for learner, batch in zip(maddpg.learners, maddpg.build_batches(sample, rng), strict=True):
        learner.action_gradient_norm = 0.7  # Large enough for the action penalty to matter.
        for parameter in find_optimized_parameters(learner):
            error = compute_relative_error(learner, batch, parameter, rng)
            errors[parameter.name] = max(error, errors.get(parameter.name, 0))
    return errors


def generate_configs(user_config: Config) -> Iterator[tuple[str, Config]]:
    """Yield each variant with a label, and again with each optional code path switched."""
    for variant in VARIANTS if user_config.variant == AUTO else [user_config.variant]:
        config = resolve_config(replace(user_config, variant=variant), EnvProperties({"courts": 1}))
        yield variant, config
        changes: dict[str, Settings] = {}
        if user_config.layer_norm == AUTO:
            flag = "--no-layer-norm" if config.layer_norm else "--layer-norm"
            changes[flag] = {"layer_norm": not config.layer_norm}
        if user_config.action_scale == AUTO:
            changes["--action-scale 3"] = {"action_scale": 3}
        for name, field in SETTINGS.items():  # A reader's new settings that are off by default.
            if name != "seed" and field.default == getattr(config, name) == 0:
                changes[to_flag_name(name)] = {name: True if field.default is False else 1}
        for flag, change in changes.items():
            yield f"{variant} {flag}", replace(config, **change)


def gradcheck(user_config: Config) -> None:
    """Print a row for each configuration and case. Raise MaddpgError if a gradient is wrong."""
    failures = []
    print(f"{'settings':26} {'agents':9} {'parameters':>10} {'max error':>9}")
    for (label, config), case in product(generate_configs(user_config), CASES):
        errors = check_gradients(config, case)
        unused = [name for name, error in errors.items() if error == np.inf]
        wrong = [name for name, error in errors.items() if TOLERANCE < error < np.inf]
        print(f"{label:26} {case:9} {len(errors):10} {max(errors.values()):9.1e}", *wrong, *unused)
        if wrong:
            failures.append(
                f"the gradient is wrong for {', '.join(wrong)} ({label}, {case}); an error "
                "propagates to all earlier layers, so check the last of these and the next one"
            )
        if unused:
            failures.append(f"{', '.join(unused)}: optimized, but with no effect on the loss")
    if failures:
        raise MaddpgError(failures[0])
    print(f"Every relative error is below {TOLERANCE:g}.")
