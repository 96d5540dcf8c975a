"""Finds the tensors in whatever a module takes or returns."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

MAX_DEPTH = 8  # also ends cycles


def tensors_in(value: Any, depth: int = MAX_DEPTH) -> list[Tensor]:
    """The tensors in nested sequences, mappings, dataclasses and plain objects, in order."""
    if isinstance(value, Tensor):
        return [value]
    if depth == 0 or value is None or isinstance(value, (str, bytes, int, float, type, torch.nn.Module)):
        return []
    if isinstance(value, (tuple, list, deque)):
        children = list(value)
    elif isinstance(value, Mapping):
        children = list(value.values())
    elif dataclasses.is_dataclass(value):
        children = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, SimpleNamespace):
        children = list(vars(value).values())
    else:
        # An object of unknown type (a distribution, a cache) could lead anywhere: only look at its surface.
        return [child for child in getattr(value, "__dict__", {}).values() if isinstance(child, Tensor)]
    return [tensor for child in children for tensor in tensors_in(child, depth - 1)]
