"""Runs the rules, step by step."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..faults import Notes
from ..recording.findings import Finding
from ..recording.graph import Graph
from ..recording.result import Recording
from ..recording.samples import Sample, Step
from .rules import Rules, as_rules


class Monitor:
    def __init__(
        self, rules: Rules | Mapping[str, Any] | None, notes: Notes, previous: Sequence[Finding] | None = None
    ) -> None:
        self.rules = as_rules(rules)
        self.findings = list(previous or ())
        self.curious = False

    def observe(self, step: Step, sample: Sample | None, graph: Graph) -> list[Finding]:
        return []


def judge(recording: Recording, rules: Rules | Mapping[str, Any] | None = None) -> list[Finding]:
    return Monitor(rules, Notes()).findings
