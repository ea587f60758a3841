"""The global random number generators of NumPy and Python, which many environments use."""

# ruff: noqa: NPY002
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_global_rngs(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def preserve_global_rng_state() -> Iterator[None]:
    """Restore the state of both generators on exit."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
