"""Numba decorators.

Keep compiled callers and callees in one file: Numba invalidates a cache entry only when the
caller's own file changes.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., object])

# NumPy's error model omits the division-by-zero check. The simulator allocates no arrays, so it
# needs no reference counting (_nrt), which would add compile time and run time.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def compiled(function: F) -> F:
    """Compile `function` on its first call, and cache the result on disk."""
    try:
        return cast(F, njit(cache=True, **OPTIONS)(function))
    except RuntimeError:  # No cache directory is writable.
        return cast(F, njit(**OPTIONS)(function))


def compiled_helper(function: F) -> F:
    """Let compiled code call `function`. Calls from Python run it uncompiled."""
    return cast(F, register_jitable(**OPTIONS)(function))
