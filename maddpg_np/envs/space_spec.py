"""The structure of a Gymnasium space, in a form that can be stored and used without Gymnasium."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.environment import make_slices


@dataclass
class SpaceSpec:
    """Flat values have the layout of gymnasium.spaces.flatten. Box bounds are not needed for it."""

    type: str  # the name of the Gymnasium class, or "Custom"
    shape: Sequence[int] = ()
    dtype: str = "float32"
    nvec: Sequence[int] = ()  # the size of each one-hot vector, if the flat value is one-hot
    start: Sequence[int] = ()  # the integer that the first entry of each one-hot vector encodes
    keys: Sequence[Any] = ()  # of a Dict, in order; or the characters of a Text
    spaces: Sequence["SpaceSpec"] = ()  # the subspaces of a Dict, Tuple or OneOf
    flatten_custom: Callable[[Any], Any] = np.asarray  # not stored: a loaded spec needs flat values

    def __post_init__(self) -> None:
        self.shape = tuple(self.shape)
        self.element_count = np.broadcast_to(0, self.shape).size  # also validates the shape
        if np.dtype(self.dtype).kind not in "biuf" or min(self.nvec, default=1) < 1:
            raise ValueError("a space needs a numeric dtype and positive nvec entries")
        self.is_float = np.dtype(self.dtype).kind == "f"
        self.flat_size = sum(self.nvec) or self.element_count
        self.one_hot_edges = np.cumsum([0, *self.nvec])
        if self.type == "Dict" and len(set(self.keys)) != len(self.spaces):
            raise ValueError("a Dict needs a distinct key for each subspace")
        if self.type in ("Dict", "Tuple"):
            self.element_count = sum(space.element_count for space in self.spaces)
            self.flat_size = sum(space.flat_size for space in self.spaces)
        self.element_slices = make_slices(space.element_count for space in self.spaces)
        self.flat_slices = make_slices(space.flat_size for space in self.spaces)

    def __str__(self) -> str:
        if self.spaces:
            pairs = zip(self.keys or range(len(self.spaces)), self.spaces, strict=True)
            return f"{self.type}({', '.join(f'{key!r}: {space}' for key, space in pairs)})"
        if self.nvec:
            return f"{self.type}({list(self.nvec)}, start={list(self.start)})"
        return f"{self.type}({self.shape}, {self.dtype})"

    def to_dict(self) -> dict[str, Any]:
        fields = {
            "type": self.type,
            "shape": self.shape,
            "dtype": None if self.spaces else self.dtype,
            "nvec": self.nvec,
            "start": self.start,
            "keys": [key if isinstance(key, int) else str(key) for key in self.keys],
            "spaces": [space.to_dict() for space in self.spaces],
        }
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "SpaceSpec":
        fields = {"spaces": (), **fields}
        spaces = [cls.from_dict(space) for space in fields.pop("spaces")]
        return cls(**fields, spaces=spaces, flatten_custom=np.asarray)

    def split_value(self, value: Any) -> Any:
        """Return the part of `value` that belongs to each subspace of a Dict or Tuple."""
        return [value[key] for key in self.keys] if self.type == "Dict" else value

    def flatten(self, value: Any, out: np.ndarray) -> None:
        """Write `value` into `out` (flat_size,). Raise where Gymnasium would round or wrap it."""
        if self.type == "Box" and self.is_float:
            out[:] = np.asarray(value, np.float32).reshape(self.flat_size)
        elif self.type in ("Dict", "Tuple"):
            parts = zip(self.spaces, self.split_value(value), self.flat_slices, strict=True)
            for space, part, columns in parts:
                space.flatten(part, out[columns])
        elif self.type == "OneOf":
            out[0], space = value[0], self.spaces[value[0]]
            space.flatten(value[1], out[1 : 1 + space.flat_size])
            out[1 + space.flat_size :] = out[1]
        elif self.type == "Text":
            out[:] = len(self.keys)
            out[: len(value)] = [self.keys.index(character) for character in value]
        elif self.type == "Custom":
            out[:] = np.reshape(self.flatten_custom(value), self.flat_size)
        else:
            self.flatten_integers(np.asarray(value).reshape(self.element_count), out)

    def flatten_integers(self, values: np.ndarray, out: np.ndarray) -> None:
        integers = values.astype(bool if self.type == "MultiBinary" else self.dtype)
        if (integers != values).any():
            raise ValueError(f"the values are not representable as {integers.dtype}")
        if not self.nvec:
            out[:] = integers
            return
        first, stop = self.one_hot_edges[:-1], self.one_hot_edges[1:]
        indices = first + integers.astype(int) - self.start
        if ((indices < first) | (indices >= stop)).any():
            raise ValueError("the values are out of range")
        out[:] = 0
        out[indices] = 1

    def unflatten(self, values: np.ndarray) -> Any:
        """Return the rows of `values` (B, element_count), which are not one-hot, as B members."""
        if not self.spaces:
            return values.astype(self.dtype).reshape(len(values), *self.shape)
        pairs = zip(self.spaces, self.element_slices, strict=True)
        rows = zip(*(space.unflatten(values[:, columns]) for space, columns in pairs), strict=True)
        return [dict(zip(self.keys, row, strict=True)) if self.keys else row for row in rows]

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """Return an array that is true for allowed actions. `mask` is flat, or as in sample()."""
        if mask is None:
            return np.ones(self.flat_size, bool)
        if isinstance(mask, Mapping) or (self.type == "Tuple" and len(mask) == len(self.spaces)):
            pairs = zip(self.spaces, self.split_value(mask), strict=True)
            return np.concatenate([space.flatten_mask(part) for space, part in pairs])
        values = ravel_nested(mask)
        if self.type == "MultiBinary" and values.size == self.element_count:
            return np.stack([values != 1, values != 0], axis=1).ravel()  # 2 allows both 0 and 1
        return values != 0


def ravel_nested(values: Any) -> np.ndarray:
    """Return the numbers in nested sequences of any lengths, in row-major order."""
    try:
        return np.asarray(values, np.float32).ravel()
    except ValueError:
        if isinstance(values, str):
            raise
        return np.concatenate([ravel_nested(part) for part in values])
