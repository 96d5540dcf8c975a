"""Runs the user's own rules."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..recording.findings import HEALTH, Finding
from ..recording.samples import Sample
from ..recording.tables import stats_table
from .rules import CustomRule
from .symptom import Symptom


def custom_symptoms(rule: CustomRule, sample: Sample) -> Iterator[Symptom]:
    result = rule(stats_table([sample]).to_pandas())
    if result is None:
        return
    for finding in result if isinstance(result, Iterable) and not isinstance(result, str) else [result]:
        if not isinstance(finding, Finding):
            raise TypeError(
                f"a custom rule must return a Finding, several or None, not {type(finding).__name__}"
            )
        if finding.severity not in HEALTH:
            raise ValueError(f"severity must be one of {', '.join(HEALTH)}, not {finding.severity!r}")
        yield Symptom(
            kind=str(finding.kind),
            severity=finding.severity,
            name=str(finding.name),
            affected=tuple(map(str, finding.affected or filter(None, [finding.name]))),
            message=str(finding.message or finding.kind),
            hint=str(finding.hint),
            evidence=json.loads(json.dumps(dict(finding.evidence), default=_plain), parse_constant=str),
        )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
