"""Which fault explains which. A missing zero_grad ends in dead units and a collapse, yet is one fault."""

from typing import NamedTuple

LINGER = 30  # steps after a cause was last seen in which it can still do harm
SLACK = 2  # steps by which a cause may be noticed after its effect

# A role is a kind, or "kind:variant" where variants differ in what they explain.
_STARVED = {"vanishing_gradient", "no_gradient:zero", "not_updating", "collapse", "asymmetry"}
_BLOCKED = {*_STARVED, "collapse:abrupt"}
_BLOWN_UP = {
    *_BLOCKED,
    "vanishing_gradient:gradual",
    *("update_too_large", "exploding_activation", "exploding_gradient", "exploding_gradient:recurrent"),
    *("dead_units", "saturation", "spike", "spike:loss", "nonfinite"),
}
# What each role can bring about. Of two that begin in the same step, the earlier here is the cause.
EFFECTS: dict[str, set[str]] = {
    "nonfinite:input": set(),
    "stale_gradients": _BLOWN_UP,
    "input_scale": {*_BLOWN_UP, "spike:input"},
    "spike:input": _BLOWN_UP,
    "spike:loss": _BLOWN_UP,
    "not_updating:left_out": {"collapse"},
    "no_gradient:cut": {"collapse"},
    "no_gradient:uncalled": set(),
    "not_updating:rate": _STARVED - {"vanishing_gradient"},
    "exploding_activation": _BLOWN_UP,
    "exploding_gradient:recurrent": _BLOWN_UP,
    "dead_units": _BLOCKED,
    "saturation": {*_BLOCKED, "vanishing_gradient:gradual", "exploding_gradient", "spike"},
    "exploding_gradient": _BLOWN_UP,
    "update_too_large": _BLOWN_UP,
    "vanishing_gradient:gradual": _BLOCKED,
    "collapse:abrupt": _STARVED,
    "vanishing_gradient": _STARVED,
    "not_updating:rounding": {"collapse", "no_gradient:zero"},
    "no_gradient:zero": {"collapse"},
    "spike": _BLOWN_UP,
    "not_updating": set(),
    "collapse": set(),
    "nonfinite": set(),
    "asymmetry": set(),
}
_PRECEDENCE = {role: rank for rank, role in enumerate(EFFECTS)}


class Course(NamedTuple):
    """When an incident took place, and in what role."""

    role: str
    step: int
    last_step: int
    from_start: bool  # seen in the first sample, so no update can have brought it about


def role_of(kind: str, variant: str) -> str:
    return f"{kind}:{variant}" if f"{kind}:{variant}" in EFFECTS else kind


def order(course: Course) -> tuple[float, int]:
    """Earlier incidents first. Updates do their harm before the next forward pass shows it."""
    lead = SLACK + 0.5 if course.role in ("update_too_large", "stale_gradients") else 0
    if course.role in ("spike:input", "spike:loss", "input_scale"):
        lead = SLACK + 0.75  # comes from outside, and an update in the same step is its effect
    return (-1e9 if course.from_start else course.step - lead), _PRECEDENCE.get(course.role, len(EFFECTS))


def explains(cause: Course, effect: Course) -> bool:
    if cause.role == effect.role or effect.role not in EFFECTS.get(cause.role, ()):
        return False
    if effect.step > cause.last_step + LINGER and effect.role not in _BLOCKED:
        return False
    if order(cause) < order(effect):
        return True
    # An untrained network can look starved by itself. What keeps it so may start later.
    one_way = cause.role not in EFFECTS.get(effect.role, ())
    return one_way and cause.step <= (effect.last_step if effect.role in _STARVED else effect.step + SLACK)
