"""Samples and steps as Arrow tables, and back."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, get_type_hints

import numpy as np
import pandas as pd
import pyarrow as pa

from . import documents
from .result import Recording
from .samples import COLUMNS, Key, Origin, Sample, Step

_ARROW: dict[Any, Any] = {
    int: pa.int64(),
    bool: pa.bool_(),
    float: pa.float64(),
    float | None: pa.float64(),
    bytes: pa.binary(),
}
_KEY = pa.schema([("name", pa.string()), ("kind", pa.string()), ("call", pa.int32()), ("output", pa.int32())])
STATS = pa.schema(
    [
        ("step", pa.int64()),
        *_KEY,
        *((name, _ARROW.get(kind) or pa.from_numpy_dtype(kind)) for name, kind in COLUMNS.items()),
    ]
)
# A field that is no plain number is stored as JSON text, or as null if it is empty.
STEPS = pa.schema([(name, _ARROW.get(kind, pa.string())) for name, kind in get_type_hints(Step).items()])


def stats_table(samples: Sequence[Sample]) -> pa.Table:
    if not samples:
        return STATS.empty_table()
    keys = []
    for shared, group in groupby(samples, lambda sample: sample.keys):
        columns = [[key[field] for key in shared] for field in range(len(_KEY))]
        keys += [pa.table(columns, schema=_KEY)] * len(list(group))
    step = np.repeat([sample.step for sample in samples], [len(sample.keys) for sample in samples])
    values = (np.concatenate([sample.columns[name] for sample in samples]) for name in COLUMNS)
    return pa.table([step, *pa.concat_tables(keys).combine_chunks().columns, *values], schema=STATS)


def steps_table(steps: Sequence[Step]) -> pa.Table:
    rows = list(map(vars, steps))
    columns = []
    for field in STEPS:
        name = field.name
        values = [row[name] for row in rows]
        if field.type == pa.string():
            values = [documents.dumps(value) if value else None for value in values]
        columns.append(pa.array(values, field.type))
    return pa.table(columns, schema=STEPS)


def to_frame(table: pa.Table) -> pd.DataFrame:
    """On this thread alone, to take no cores from training."""
    frame: pd.DataFrame = table.to_pandas(use_threads=False)
    return frame


def replay(recording: Recording) -> Iterator[tuple[Step, Sample | None]]:
    """The steps of a recording, as capture handed them over."""
    stats = recording.stats
    sampled = stats["step"].to_numpy()
    key_columns = [stats[name].to_numpy() for name in Key._fields]
    columns = {name: stats[name].to_numpy() for name in COLUMNS}
    keys: tuple[Key, ...] = ()
    for row in recording.steps.itertuples(index=False, name=None):
        step, sample = _step(dict(zip(STEPS.names, row, strict=True))), None
        rows = slice(*np.searchsorted(sampled, [step.step, step.step + 1]))
        if rows.start < rows.stop:
            found = tuple(map(Key, *(column[rows].tolist() for column in key_columns)))
            keys = keys if found == keys else found
            sample = Sample(step.step, keys, {name: column[rows] for name, column in columns.items()})
        yield step, sample


def _step(row: dict[str, Any]) -> Step:
    origin, grad_norms = row.pop("origin"), row.pop("grad_norms")
    if pd.isna(origin):
        # pandas shows "not measured" as NaN. A measured NaN comes with an origin.
        row = {name: value for name, value in row.items() if not math.isnan(value)}
    return Step(
        **row,
        origin=None if pd.isna(origin) else documents.loads(Origin, origin),
        grad_norms={} if pd.isna(grad_norms) else json.loads(grad_norms),
    )


def csv_text(frame: pd.DataFrame) -> str:
    """CSV in which no text can pass for a spreadsheet formula. Binary columns are left out."""
    frame = frame.drop(columns=[name for name, kind in COLUMNS.items() if kind is bytes], errors="ignore")
    for name in frame:
        if len(frame) and pd.api.types.is_string_dtype(frame[name]):
            frame[name] = frame[name].str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return frame.to_csv(index=False, lineterminator="\r\n")  # so that either character in a name is quoted
