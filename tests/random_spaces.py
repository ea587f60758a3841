"""Seeded generators of Gymnasium spaces and action masks, for property tests."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Text, Tuple

SHAPES = [(1,), (3,), (1, 2), (2, 3), (2, 1, 2)]
KEYS = [7, "target", "agent"]  # not sorted, and one is the name of a Gymnasium agent


def choose(rng, options):
    return options[rng.integers(len(options))]


def make_float_box(rng):
    dtype = choose(rng, [np.float32, np.float64])
    low = rng.normal(size=choose(rng, SHAPES)).astype(dtype)
    return Box(low, low + dtype(rng.uniform(0.1, 3)), dtype=dtype)


def make_integer_space(rng):
    shape, start = choose(rng, SHAPES), int(rng.integers(-2, 3))
    options = [
        Discrete(rng.integers(1, 5), start=start),
        MultiDiscrete(rng.integers(1, 4, shape), np.int32, start=np.full(shape, start)),
        MultiBinary(shape),
        Box(start, start + 2, shape, np.int16),
    ]
    return choose(rng, options)


def make_nested_space(rng, make_leaf, depth=2):
    if not depth or rng.random() < 0.5:
        return make_leaf(rng)
    parts = [make_nested_space(rng, make_leaf, depth - 1) for _ in range(rng.integers(1, 4))]
    return choose(rng, [Tuple(parts), Dict(list(zip(KEYS[-len(parts) :], parts, strict=True)))])


def make_observation_space(rng):
    def make_leaf(rng):
        box, integers = make_float_box(rng), make_integer_space(rng)
        return choose(rng, [box, box, integers, integers, Text(3), OneOf([box, integers])])

    return make_nested_space(rng, make_leaf)


def make_action_space(rng, is_discrete):
    return make_nested_space(rng, make_integer_space if is_discrete else make_float_box)


def sample_action_mask(space, rng):
    """Return a mask in the layout of `space.sample(mask)`, and a predicate for allowed actions."""
    if isinstance(space, MultiBinary):
        mask = rng.integers(0, 3, space.shape, np.int8)
        return mask, lambda action: ((mask == 2) | (mask == action)).all()
    if isinstance(space, Discrete):
        mask = rng.integers(0, 2, space.n, np.int8)
        mask[rng.integers(space.n)] = 1
        return mask, lambda action: mask[action - space.start]
    if isinstance(space, Box):
        space = MultiDiscrete(space.high - space.low + 1, start=space.low)
    keys = (
        list(space.keys())
        if isinstance(space, Dict)
        else range(len(space if space.shape is None else space.nvec))
    )
    masks, predicates = zip(*(sample_action_mask(space[key], rng) for key in keys), strict=True)

    def is_allowed(action):
        return all(test(action[key]) for key, test in zip(keys, predicates, strict=True))

    return dict(zip(keys, masks, strict=True)) if isinstance(space, Dict) else masks, is_allowed
