"""Thresholds, muting and custom rules."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import translate
from functools import lru_cache
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from ..recording.findings import KINDS, Finding

if TYPE_CHECKING:
    import pandas as pd

CustomRule = Callable[["pd.DataFrame"], Finding | Iterable[Finding] | None]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What counts as a fault. Every threshold is free of the loss scale, the batch size and the width.

    `mute` takes "kind", "kind:layers" and "*:layers", where layers is a glob that also covers children.
    `custom` takes functions from the `stats` rows of one step to a Finding, several, or None.
    """

    # Backward gain is the gradient's norm at a layer over that at the last one.
    vanishing_gain: float = 3e-4
    exploding_gain: float = 100.0
    asymmetry_ratio: float = 1e3
    activation_size: float = 100.0
    input_size: float = 15.0
    dead_share: float = 0.8
    saturated_share: float = 0.7
    collapse_spread: float = 0.015
    update_size: float = 0.7
    stuck_share: float = 0.8
    least_update: float = 1e-6
    spike_ratio: float = 8.0
    gradient_spike_ratio: float = 15.0
    idle_steps: int = 12
    skipped_steps: int = 40
    patience: int = 5

    mute: Sequence[str] = ()
    custom: Sequence[CustomRule] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name not in ("mute", "custom"):
                _check_threshold(field.name, getattr(self, field.name), whole=field.type == "int")
        object.__setattr__(self, "mute", _several("mute", self.mute, "strings", lambda x: isinstance(x, str)))
        object.__setattr__(self, "custom", _several("custom", self.custom, "functions", callable))
        for entry in self.mute:
            kind = entry.partition(":")[0]
            if kind not in (*KINDS, "*") and not self.custom:  # a custom rule names its own kinds
                raise ValueError(
                    f"mute={entry!r}: {kind!r} is no kind of finding. Write 'kind', 'kind:layers' or "
                    f"'*:layers', with one of {', '.join(KINDS)}"
                )


def as_rules(rules: Rules | Mapping[str, Any] | None) -> Rules:
    if rules is None or isinstance(rules, Rules):
        return rules or Rules()
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must be a Rules, a dict of its fields or None, not {type(rules).__name__}")
    valid = [field.name for field in fields(Rules)]
    if unknown := [name for name in rules if name not in valid]:
        raise ValueError(f"rules has no setting {unknown[0]!r}. Choose from {', '.join(valid)}")
    return Rules(**rules)


def is_muted(rules: Rules, kind: str, name: str) -> bool:
    return bool(rules.mute) and _muted_names(rules.mute, kind).match(name) is not None


@lru_cache(maxsize=256)
def _muted_names(mute: tuple[str, ...], kind: str) -> re.Pattern[str]:
    entries = (entry.partition(":") for entry in mute)
    globs = [layers if colon else "*" for muted, colon, layers in entries if muted in (kind, "*")]
    return re.compile("|".join(translate(glob + tail) for glob in globs for tail in ("", ".*")) or "(?!)")


def _check_threshold(name: str, value: Any, *, whole: bool) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
        raise TypeError(f"{name} must be {'a whole' if whole else 'a'} number, not {value!r}")
    is_share = name.endswith(("_share", "_spread"))
    if not (0 < float(value) <= 1 if is_share else 0 < float(value) < math.inf):
        wanted = "above 0 and at most 1" if is_share else "positive and finite"
        raise ValueError(f"{name} must be {wanted}, not {value!r}. To turn a rule off, use mute=")


def _several(name: str, given: Any, wanted: str, fits: Callable[[Any], bool]) -> tuple[Any, ...]:
    items = (given,) if fits(given) or not isinstance(given, Iterable) else tuple(given)
    if not all(map(fits, items)):
        raise TypeError(f"{name} must be a list of {wanted}, not {given!r}")
    return items
