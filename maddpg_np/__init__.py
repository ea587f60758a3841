"""Multi-agent actor-critic learning in NumPy and Numba. docs/python.md describes these names."""

from importlib import import_module
from typing import Any

from .config import Config
from .errors import MaddpgError

__version__ = "0.5.0"
_LAZY_MODULES = {  # Imported on first use, so that `--help` does not import NumPy or Numba.
    "train": ".training.train",
    "resume": ".training.train",
    "load_config": ".storage.config_file",
    "load_policy": ".evaluation.policy",
    "evaluate": ".evaluation.evaluate",
    "watch": ".evaluation.watch",
    "export": ".evaluation.onnx_export",
    "compare": ".study.compare",
}
__all__ = ["Config", "MaddpgError", *_LAZY_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)
