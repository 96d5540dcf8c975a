"""The rows of a sampled step while they are being measured, and how they become a `Sample`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from ..recording.samples import COLUMNS, Key, Sample
from .meter import Meter, Reading
from .tally import Floats, Tally, columns, joined, merged, tally_pieces

# The columns that are not measured from a tensor, with their value where they do not apply.
FACTS = {
    "order": -1,
    "seconds": np.nan,
    "reused": np.nan,
    "bits": 0,
    "trainable": False,
    "optimized": False,
    "estimated": False,
    "integer": False,
    "shard": False,
}


@dataclass(slots=True)
class Row:
    key: Key
    reading: Reading
    facts: dict[str, Any] = field(default_factory=dict)
    divisor: float = 1.0  # the loss scale that the tensor still carries
    whole: int = 0  # the size of the tensor, if only a subsample was read


@dataclass
class Sheet:
    meter: Meter = field(default_factory=Meter)
    rows: list[Row] = field(default_factory=list)

    def results(self) -> list[Tensor]:
        """Everything that has to cross to the host."""
        self.meter.flush()
        return [tensor for block in self.meter.blocks for tensor in block.results.values()]


@dataclass
class Pooled:
    """One entry per key."""

    keys: tuple[Key, ...]
    tally: Tally
    facts: list[dict[str, Any]]


def pooled(sheets: Sequence[Sheet], arrays: Iterator[Floats]) -> Pooled:
    """Pool the rows that share a key. `arrays` yields the sheets' `results`, on the host."""
    index: dict[Key, int] = {}
    facts: list[dict[str, Any]] = []
    parts, groups = [], []
    for sheet in sheets:
        divisor, stretch = np.ones((2, sheet.meter.piece_count))
        for row in sheet.rows:
            reading, at = row.reading, index.setdefault(row.key, len(index))
            if at == len(facts):
                facts.append({"integer": reading.integer, "shard": reading.shard, **row.facts})
            elif "seconds" in row.facts:
                facts[at]["seconds"] = facts[at].get("seconds", 0.0) + row.facts["seconds"]
            groups += [at] * len(reading.pieces)
            if row.divisor != 1:
                divisor[reading.pieces] = row.divisor
            if row.whole:
                stretch[reading.pieces] = row.whole
        tally = tally_pieces(sheet.meter, arrays, divisor)
        factor = np.where(stretch > 1, stretch / np.maximum(tally.numel, 1), 1)
        for counts in (tally.numel, tally.finite, tally.nan, tally.zeros):
            counts *= factor
        pieces = chain.from_iterable(row.reading.pieces for row in sheet.rows)
        parts.append(tally.take(np.fromiter(pieces, np.intp)))
    return Pooled(tuple(index), merged(joined(parts), np.array(groups, np.intp), len(index)), facts)


def sample_of(step: int, rows: Pooled) -> Sample:
    found = columns(rows.tally)
    for name in ("numel", "nan", "inf"):
        found[name] = found[name].round()
    for name, default in FACTS.items():
        found[name] = np.array([facts.get(name, default) for facts in rows.facts])
    for name, kind in COLUMNS.items():
        found[name] = found[name].astype(object if kind is bytes else kind)
    return Sample(step, rows.keys, found)
