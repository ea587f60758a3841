"""Numba decorators for the hot loops."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit

F = TypeVar("F", bound=Callable[..., object])

# On Linux, freeing one large block raises malloc's mmap threshold (see mallopt(3)). Without this,
# the temporary arrays of a wide network cause hundreds of page faults in every update.
np.empty(30 * 2**20, np.uint8)


def compiled(function: F, **options: Any) -> F:
    """Compile `function` with Numba on its first call, and cache the result on disk.

    Keep compiled callers and callees in one file: Numba invalidates a cache entry only when the
    caller's own file changes.
    """
    # NumPy's error model omits the division-by-zero check, which would prevent vectorization.
    options |= {"error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(F, njit(cache=True, **options)(function))
    except RuntimeError:  # No cache directory is writable.
        return cast(F, njit(**options)(function))


def compiled_reduction(function: F) -> F:
    """Like `compiled`, but additions may be reordered, so that sums can be vectorized."""
    return compiled(function, fastmath={"reassoc"})
