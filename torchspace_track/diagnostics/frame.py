"""A sample as arrays over its layers, in the order in which they return, and over its parameters."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..recording.samples import Sample
from .anatomy import Anatomy, Call, is_bias, owner

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


class Lineup:
    """Which row describes what. It holds for all samples with the same keys. A missing row is -1."""

    def __init__(self, sample: Sample, anatomy: Anatomy) -> None:
        self.keys, self.anatomy = sample.keys, anatomy
        integer, order = sample.columns["integer"].tolist(), sample.columns["order"].tolist()
        rows: dict[str, dict[Call, int]] = {
            kind: {} for kind in ("activation", "gradient", "weight", "weight_grad", "update")
        }
        inputs = []
        for row, (name, kind, call, output) in enumerate(sample.keys):
            if kind == "input":
                inputs.append(row)
            elif output == 0 and not integer[row]:
                rows[kind][name, call] = row

        # What a parametrization returns is a weight, and no activation.
        calls = [call for call in rows["activation"] if "parametrizations." not in call[0]]
        self.calls = sorted(calls, key=lambda call: order[rows["activation"][call]])
        self.names = [name for name, _ in self.calls]
        self.parameters = [name for name, _ in rows["weight"]]
        self.owners = [owner(name) for name in self.parameters]
        self.rows = {"input": np.array(inputs, np.intp)}
        for sort, found in rows.items():
            keys = self.calls if sort in ("activation", "gradient") else rows["weight"]
            self.rows[sort] = np.array([found.get(key, -1) for key in keys], np.intp)

        # The graph adds the layers whose weights are tied to another's. The root is no layer among others.
        owners, nodes = set(self.owners), anatomy.nodes
        weighted = [
            name in owners or bool((name, 0) in nodes and nodes[name, 0].parameters) for name in self.names
        ]
        inner = [index for index, name in enumerate(self.names) if name and weighted[index]]
        self.weighted: Indices = np.array(inner or np.flatnonzero(weighted), np.intp)
        self.applies = np.array([anatomy.applies.get(call, "") for call in self.calls], str)
        self.feeds = np.array([anatomy.feeds.get(call, "") for call in self.calls], str)
        self.rectified: Indices = np.flatnonzero(
            [anatomy.applies.get(call, anatomy.feeds.get(call)) in ("relu", "soft") for call in self.calls]
        )
        self.bounded = [
            (at, anatomy.bounded[call]) for at, call in enumerate(self.calls) if call in anatomy.bounded
        ]

        self.fan_ins = np.array([anatomy.fan_ins.get(name, np.nan) for name in self.parameters], float)
        self.is_bias = np.array([is_bias(name) for name in self.parameters], bool)
        self.is_fused = np.array([name in anatomy.fused for name in self.owners], bool) & (self.fan_ins > 1)

    @cached_property
    def call_counts(self) -> Counter[str]:
        return Counter(self.names)

    def label(self, layer: int) -> str:
        """The name to show for a layer. One ReLU module often serves several, and then says too little."""
        if self.call_counts[self.names[layer]] > 1:
            return self.names[self.weighted_before(layer)]
        return self.names[layer]

    def weighted_before(self, layer: int) -> int:
        """The last weighted layer up to and including this one; itself if there is none."""
        count = int(np.searchsorted(self.weighted, layer, side="right"))
        return int(self.weighted[count - 1]) if count else layer


class Rows(dict[str, NDArray[Any]]):
    """The columns of some rows of a sample, gathered on first use. A missing row reads as NaN."""

    def __init__(self, sample: Sample, rows: Indices) -> None:
        self._sample, self._rows = sample, rows

    def __missing__(self, column: str) -> NDArray[Any]:
        values = self._sample.columns[column][self._rows]
        if values.dtype.kind == "f":
            values[self._rows < 0] = np.nan
        self[column] = values
        return values


@dataclass
class Frame:
    sample: Sample
    lineup: Lineup

    def __post_init__(self) -> None:
        rows = {kind: Rows(self.sample, found) for kind, found in self.lineup.rows.items()}
        self.inputs, self.activations, self.gradients = rows["input"], rows["activation"], rows["gradient"]
        self.weights, self.weight_grads, self.updates = rows["weight"], rows["weight_grad"], rows["update"]

    @cached_property
    def chain(self) -> Indices:
        """The weighted layers that a gradient reached. The last is the head."""
        weighted = self.lineup.weighted
        return weighted[self.gradients["rms"][weighted] > 0]

    @cached_property
    def gradient_norms(self) -> Floats:
        """Along the chain. Unlike an RMS, a norm survives a well-scaled layer of any shape unchanged."""
        return np.asarray((self.gradients["rms"] * np.sqrt(self.gradients["numel"]))[self.chain])

    @cached_property
    def head_gradient(self) -> float:
        return float(self.gradient_norms[-1]) if len(self.chain) else np.nan

    @cached_property
    def head(self) -> int | None:
        """The weighted layer that makes the output."""
        layers = self.chain if len(self.chain) else self.lineup.weighted
        return int(layers[-1]) if len(layers) else None
