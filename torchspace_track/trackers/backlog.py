"""Reads from the folder the points that a tracker's curves still lack."""

from collections.abc import Iterator

import pyarrow as pa

from ..recording import layout, reader
from ..recording.result import Recording
from ..recording.tables import STATS, replay
from .base import Bulletin, Pulse

Position = tuple[int, int]  # session, step


def pulses(bulletin: Bulletin, after: Position) -> Iterator[tuple[Position, Pulse]]:
    """The steps between `after` and the bulletin's own that get a point, with the findings up to each."""
    if bulletin.pulse is None:
        return
    folder, findings = bulletin.folder, bulletin.summary.findings
    until = (bulletin.session, bulletin.pulse.step.step)
    eventful, last = {finding.step for finding in findings}, (after[0], _bucket(after[1]))
    for part, valid in layout.history(layout.listing(folder)):
        start = max(valid.start, after[1] + 1) if part.session == after[0] else valid.start
        stop = min(valid.stop, until[1]) if part.session == until[0] else valid.stop
        if not (after[0] <= part.session <= until[0] and start < stop):
            continue
        for steps in reader.groups(folder, part, "steps", range(start, stop)):
            rows = []
            for row, (step, sampled) in enumerate(
                zip(*steps.select(["step", "sampled"]).to_pydict().values(), strict=True)
            ):
                if step in eventful or (sampled and (part.session, _bucket(step)) != last):
                    rows.append(row)
                    last = (part.session, _bucket(step))
            if not rows:
                continue
            chosen = steps.take(rows)
            selection = reader.Selection(tuple(chosen["step"].to_pylist()))
            stats = pa.concat_tables(
                [STATS.empty_table(), *reader.groups(folder, part, "stats", valid, selection)]
            )
            for step, sample in replay(Recording(stats=stats.to_pandas(), steps=chosen.to_pandas())):
                yield (
                    (part.session, step.step),
                    Pulse(step, sample, [it for it in findings if it.step <= step.step]),
                )


def _bucket(step: int) -> int:
    """Each of the first 256 steps has its own, then there are 128 for each doubling: 1,800 in a million."""
    shift = max(step.bit_length() - 8, 0)
    return step >> shift << shift
