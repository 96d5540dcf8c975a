"""Asks for samples between the scheduled ones: to settle a suspicion, or because something has shifted."""

from ..recording.samples import Step
from .window import Window

BUDGET = 48  # samples that may be asked for in a row
REFILL = 0.002  # per step, so that endless suspicion costs one sample in 500 steps
SHIFT = 4  # the factor by which a signal must differ from its value at the last sample
SHIFTED_STEPS = 3  # in a row; one odd batch is no shift


class Curiosity:
    def __init__(self) -> None:
        self._budget = float(BUDGET)
        self._anchor: tuple[float, ...] = ()
        self._shifted = 0

    def wants_sample(self, window: Window, *, sampled: bool, suspicious: bool) -> bool:
        signals = _signals(window.step)
        if sampled:
            self._anchor, self._shifted = signals, 0
        elif not window.step.skipped:
            shifted = any(
                now > SHIFT * then or then > SHIFT * now
                for now, then in zip(signals, self._anchor, strict=False)
            )
            self._shifted = self._shifted + 1 if shifted else 0
        self._budget = min(self._budget + REFILL, BUDGET)
        wanted = suspicious or self._shifted >= SHIFTED_STEPS or window.rate_jumped_at == window.step.step
        if not wanted or self._budget < 1:
            return False
        self._budget -= 1
        return True


def _signals(step: Step) -> tuple[float, ...]:
    gain = (step.grad_norm or 0) / step.output_grad_rms if step.output_grad_rms else 0
    return step.input_rms or 0, step.output_rms or 0, step.learning_rate or 0, gain
