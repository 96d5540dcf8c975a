"""A run as its reader sees it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .findings import Finding, Note
from .graph import Graph

if TYPE_CHECKING:
    import pandas as pd

    from ..diagnostics import Rules
    from ..panel import Inline


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Everything about a run but its tables. It stays small however long the run is."""

    name: str = ""  # the `name=` of watch()
    graph: Graph = field(default_factory=Graph)
    findings: list[Finding] = field(default_factory=list)  # most important first
    notes: list[Note] = field(default_factory=list)
    interval: int = 1  # steps between samples, at the end
    overhead: float | None = None  # our share of the training thread's time, as measured


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Recording(Summary):
    """`stats` has a row per tensor per sampled step, and `steps` a row per step."""

    stats: pd.DataFrame
    steps: pd.DataFrame

    def judge(self, rules: Rules | dict[str, Any] | None = None) -> Recording:
        """The same recording, with the findings that `rules` give."""
        from .. import diagnostics

        return replace(self, findings=diagnostics.judge(self, rules))

    def show(self, height: int = 620) -> Inline:
        """The panel, for a notebook."""
        from .. import panel

        return panel.inline(panel.page(self), height)

    def export_html(self, path: str | PathLike[str], *others: Recording) -> Path:
        """Write the panel as one self-contained file, with `others` as further models in it."""
        from .. import panel

        Path(path).write_text(panel.page(self, *others), encoding="utf-8")
        return Path(path)

    def _repr_html_(self) -> str:
        return self.show()._repr_html_()

    def __repr__(self) -> str:
        return f"<Recording of {len(self.steps)} steps, {len(self.findings)} findings>"
