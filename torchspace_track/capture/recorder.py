"""The one stateful piece of capture: it hears the hooks, and cuts what they report into steps."""

import math
import time
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.autograd.graph import Node
from torch.optim import Optimizer

from ..faults import Notes
from ..recording.samples import Key, Sample, Step
from . import internals, names, optimizers, steps, tensors
from . import parameters as weights
from .compiled import GradientSink
from .forward import Forward
from .gauges import gauge, gradient_norms
from .internals import Unseen
from .meter import Meter
from .parameters import Parameter, ParameterRows, gradients_of
from .passes import Trip
from .results import Results
from .schedule import Schedule
from .sheet import Row
from .sites import Arguments, Site, Sites
from .steps import OpenStep
from .structure import Structure
from .suspects import Suspects
from .tensors import Unmeasurable

MAX_TRIPS = 4096  # in one step
BLIND = (
    "no module was seen running, so activations, gradients and the graph are missing. If the model ran "
    "under torch.compile before watch(), call watch() first, or torch.compiler.reset() after it"
)


class Scaler(Protocol):
    def get_scale(self) -> float: ...


class OurTurn:
    """A stretch of our own work on the training thread: guarded, and charged to us."""

    def __init__(self, notes: Notes) -> None:
        self.seconds = 0.0
        self._guard = notes.guard("capture")
        self._depth, self._began = 0, 0.0

    def __enter__(self) -> None:
        if not self._depth:
            self._began = time.perf_counter()
        self._depth += 1

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._began
        return kind is not None and self._guard.__exit__(kind, error, trace)

    def elapsed(self) -> float:
        return self.seconds + (time.perf_counter() - self._began if self._depth else 0.0)


class Recorder:
    """`on_step` runs under our guard. `after_step` runs outside it, and may raise into the user's loop."""

    def __init__(
        self,
        model: nn.Module,
        *,
        first_step: int,
        schedule: Schedule,
        selects: Callable[[str], bool],
        scaler: Scaler | None,
        collect_attributes: bool,
        every_pass: bool,
        notes: Notes,
        on_step: Callable[[Step, Sample | None], bool],
        after_step: Callable[[], None],
    ) -> None:
        self.active = True
        self.turn = OurTurn(notes)
        self.structure = Structure(notes, collect_attributes)
        self._model = weakref.ref(model)
        self._schedule, self._selects, self._scaler, self._notes = schedule, selects, scaler, notes
        self._every_pass, self._after_step = every_pass, after_step
        self._suspects = Suspects()
        self._results = Results(schedule, self._suspects, on_step)
        self._forward = Forward(notes, self.structure, self._suspects, self._gradient, every_pass)
        self._sites = Sites(self, selects)
        self._parameters: dict[int, Parameter] = {}
        self._surveyed = False
        self._step = OpenStep(first_step, False)
        self._last = OpenStep(first_step - 1, False)
        self._mark = time.perf_counter(), 0.0
        # The backward pass in progress.
        self._in_backward = False
        self._accumulates = True
        self._backward_root: Node | None = None
        # The update in progress.
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._strangers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._stranger_stepped = False
        self._depth = 0
        self._updating: list[Parameter] | None = None
        self._in_closure = self._repeating = False
        self._scaling: tuple[Optimizer, Any] | None = None
        self._fingerprint: list[Tensor] | None = None
        self._stepped_by_hand = self._told_of_steps = False
        with Unseen():
            self._survey()
        self._surveyed = False  # wrappers and adapters are often added between watch() and the first step
        self._begin_step(first_step)
        optimizers.listen(self)

    # Forward

    def enter(self, site: Site, args: Arguments, kwargs: dict[str, Any], tapped: bool) -> None:
        if not self.active or self._repeating or internals.backward_id() != -1:
            return
        forward = self._forward
        if forward.stack.calls:
            with self.turn:
                forward.enter(site, args, kwargs, tapped)
            return
        if not forward.begins_trip(tapped):
            return forward.ignore(site)
        self._in_backward = False  # in case the last one raised
        self._depth *= self._in_closure
        if self._step.optimizers or self._fingerprint is not None or not self._surveyed or self._every_pass:
            with self.turn, Unseen():
                self._settle()
                if self._every_pass and site.root and self._step.trips:
                    self._end_by_hand()
                if not self._surveyed:
                    self._survey()
            self._after_step()
        with self.turn:
            forward.begin_trip(site, args, kwargs, tapped)

    def leave(self, site: Site, output: Any, tapped: bool) -> GradientSink | None:
        if not self.active or self._repeating:
            return None
        forward = self._forward
        with self.turn:
            if internals.backward_id() == -1:
                sink = forward.leave(site, output, tapped)
                if self._every_pass and forward.latest and not forward.stack.calls:
                    self._join(forward.latest)
                    self.structure.commit()
                return sink
            if forward.outputs.awaits(site):
                with Unseen():
                    forward.outputs.recomputed(site, tensors.outputs_in(output))
        return None

    # Backward

    def _gradient(self, trip: Trip, keys: list[Key], main: bool, gradient: Tensor) -> None:
        if not self.active or self._repeating or internals.under_transform():
            return
        with self.turn, Unseen():
            if not self._in_backward:
                self._backward_begins()
            step = self._step
            if not self._join(trip):
                return
            if main and (self._accumulates or trip.output_gradient is None):
                trip.output_gradient = gauge(gradient, estimate=True)
            if keys and step.sampled:
                step.gradient_meter = step.gradient_meter or Meter()
                try:
                    reading = step.gradient_meter.add(gradient)
                except Unmeasurable as reason:
                    return self._notes.add(keys[0].name, str(reason))
                for key in keys:
                    row = Row(key, reading, {"order": step.arrivals})
                    (step.gradients if self._accumulates else step.probes).append(row)
                    step.arrivals += 1

    def _join(self, trip: Trip) -> bool:
        step = self._step
        if trip.step != step.number:
            if len(step.trips) >= MAX_TRIPS:
                self._forward.measuring = False
                reason = (
                    f"only {MAX_TRIPS} passes of a step are recorded. With no optimizer, call watcher.step()"
                )
                self._notes.add("capture", reason, loud=True)
                return False
            trip.step = step.number
            step.trips.append(trip)
        return True

    def _backward_begins(self) -> None:
        self._in_backward, self._accumulates = True, internals.backward_accumulates()
        self._backward_root = internals.running_node()
        internals.after_backward(self._backward_ended)
        step = self._step
        if self._stranger_stepped and step.backwards and not gradients_of(self._parameters.values()):
            # Those passes trained another model through ours, and their gradients were thrown away.
            for trip in step.trips:
                trip.step = None
            step = self._step = OpenStep(step.number, step.sampled)
        self._stranger_stepped = False
        for trip in self._forward.end_pass():
            self._join(trip)
        self.structure.commit()
        step.arrivals = 0
        if not self._accumulates:
            step.probes = []
            return
        kept = []
        for parameter in self._parameters.values():
            if parameter.used is not None:
                gradient = parameter.tensor.grad
                if gradient is None or parameter.used not in (-1, internals.version(gradient)):
                    parameter.used = None
                else:
                    parameter.used = -1  # this pass adds to it, so its version says no more
                    kept.append(parameter)
        if step.sampled:
            step.leftovers.append(gradient_norms(gradients_of(kept), scaled=False))

    def _backward_ended(self) -> None:
        root, self._backward_root, self._in_backward = self._backward_root, None, False
        if not self.active:
            return
        with self.turn, Unseen():
            step = self._step
            step.backwards += self._accumulates
            step.has_all_norms, step.vitals = False, None
            if step.optimizers:
                return
            step.norms = []
            # Taken here, because clipping would hide a spike and spread a NaN to every gradient.
            if self._accumulates and step.backwards >= self._last.backwards:
                step.norms = gradient_norms(gradients_of(self._parameters.values()), scaled=True)
                step.has_all_norms = True
                self._look_for_backward_nan(root)
            if not self._optimizers:
                self._expect_update_by_hand()

    def _look_for_backward_nan(self, root: Node | None) -> None:
        step = self._step
        if root is None or step.origin or not all(tensors.on_host(norms.values) for norms in step.norms):
            return
        if not math.isfinite(sum([sum(norms.values.tolist()) for norms in step.norms])):
            step.origin = self._suspects.in_backward(root, steps.vitals(step, steps.read_now).grad_norms)

    # Updates by an optimizer

    def optimizer_begins(
        self, optimizer: Optimizer, closure: optimizers.Closure | None
    ) -> optimizers.Closure | None:
        if not self.active:
            return closure
        if self._depth and self._updating is not None and self._optimizers.get(id(optimizer)) is None:
            self._depth += 1  # a wrapper's inner optimizer
            return closure
        held: list[Parameter] = []
        with self.turn, Unseen():
            held = self._held_by(optimizer)
        if not held:
            self._stranger_stepped = True
            return closure
        self._depth += 1
        if self._depth > 1:
            return closure
        self._updating = None
        if closure is None:
            self._before_update(optimizer, held)
            return None
        return self._wrapped(closure, optimizer, held)

    def _wrapped(
        self, closure: optimizers.Closure, optimizer: Optimizer, held: list[Parameter]
    ) -> optimizers.Closure:
        def evaluate() -> Any:
            # Only the first evaluation is recorded: LBFGS makes the others at trial weights.
            self._in_closure, self._repeating = True, self._updating is not None
            try:
                loss = closure()
            except BaseException:
                self._depth = 0
                raise
            finally:
                self._in_closure = self._repeating = False
            if self._updating is None:
                self._before_update(optimizer, held)
            return loss

        return evaluate

    def optimizer_ended(self, optimizer: Optimizer) -> None:
        if (
            not self.active
            or not self._depth
            or (self._updating is None and id(optimizer) in self._strangers)
        ):
            return
        self._depth -= 1
        if not self._depth and self._updating is not None:
            self._scaling = None
            self._after_update(getattr(optimizer, "found_inf", 0.0))

    def scaler_begins(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        if self.active:
            with self.turn, Unseen():
                if held := self._held_by(optimizer):
                    self._scaling = optimizer, scaler.scale(torch.ones((), device=held[0].tensor.device))

    def scaler_ended(self, optimizer: Optimizer) -> None:
        """If the optimizer has not run by now, the scaler skipped it."""
        if self.active and self._scaling is not None and self._scaling[0] is optimizer:
            self._before_update(optimizer, self._held_by(optimizer), skipped=True)
            self._scaling = None
            if self._updating is not None:
                self._after_update(1.0)

    def _held_by(self, optimizer: Optimizer) -> list[Parameter]:
        if id(optimizer) not in self._optimizers and id(optimizer) not in self._strangers:
            self._survey()
            self._strangers[id(optimizer)] = optimizer
        known = self._parameters
        held = [
            each for group in optimizer.param_groups for p in group["params"] if (each := known.get(id(p)))
        ]
        if held and id(optimizer) in self._strangers:
            self._optimizers[id(optimizer)] = self._strangers.pop(id(optimizer))
        return held

    def _before_update(self, optimizer: Optimizer, held: list[Parameter], skipped: bool = False) -> None:
        with self.turn, Unseen():
            if id(optimizer) in self._step.optimizers:
                self._end_step()
            step, gradients = self._step, gradients_of(held)
            if not step.optimizers and not step.trips:
                again = (
                    id(optimizer) not in self._last.optimizers
                    and {n for n, _ in gradients} <= self._last.stepped
                )
                if again or not gradients:
                    return  # it came late to the last step, or has nothing to update
            if not step.optimizers:
                self._fingerprint, step.parameters = None, None
            for trip in self._forward.end_pass():
                self._join(trip)
            step.optimizers.append(id(optimizer))
            step.stepped.update([each.name for each in held])
            step.learning_rates += [
                group["lr"] for group in optimizer.param_groups if group.get("lr") is not None
            ]
            if self._scaler is not None:
                step.scale = float(self._scaler.get_scale())
            elif self._scaling is not None:
                step.scale = self._scaling[1]
            still_scaled = (
                getattr(optimizer, "grad_scale", None) is not None
            )  # a fused optimizer unscales itself
            if not step.has_all_norms:
                step.norms += gradient_norms(gradients, scaled=still_scaled)
                step.vitals = None
            self._updating = held
            if step.parameters is None and (step.sampled or self._results.alarms(step)):
                step.parameters = ParameterRows()
            if step.parameters is not None:
                self._measure_parameters(step.parameters, optimizer, held, still_scaled)
                if not skipped:
                    weights.snapshot(step.parameters, held)

    def _measure_parameters(
        self, rows: ParameterRows, optimizer: Optimizer, held: list[Parameter], scaled: bool
    ) -> None:
        for parameter in held:
            parameter.optimizer = id(optimizer)
        weights.measure(rows, held, self._notes, scaled=scaled)
        if len(self._step.optimizers) == 1:  # now, as zero_grad may come before the step is known to be over
            unheld = [each for each in self._parameters.values() if each.optimizer not in self._optimizers]
            weights.measure(rows, unheld, self._notes, scaled=True)

    def _after_update(self, skipped: Any) -> None:
        held, self._updating = self._updating or [], None
        with self.turn, Unseen():
            step = self._step
            step.time = time.time()
            if self._scaler is not None or step.scale is not None:
                skipped = skipped.reshape(()) if isinstance(skipped, Tensor) else skipped or 0.0
                step.skipped.append(skipped)
            if step.parameters is not None:
                weights.measure_updates(step.parameters, skipped if step.skipped else 0.0)
            for parameter in held:
                gradient = parameter.tensor.grad
                parameter.used = None if gradient is None else internals.version(gradient)
            others = len(step.stepped) < len(self._parameters) and any(
                each.name not in step.stepped and each.tensor.grad is not None
                for each in self._parameters.values()
            )
            if others or self._in_backward:
                # Another optimizer may follow. Compiled code picks its graph before we hear of the next pass.
                self._sites.switch.on |= self._schedule.may_sample(step.number + 1)
            else:
                self._end_step()
        self._after_step()

    # Updates by hand

    def step_by_hand(self) -> None:
        with self.turn, Unseen():
            self._told_of_steps = True
            if self._step.optimizers:
                self._end_step()
            elif self.active and (self._step.trips or not self._last.optimizers):
                self._end_by_hand()
        self._after_step()

    def _expect_update_by_hand(self) -> None:
        """No optimizer has been seen, and the weights may change at any moment after backward."""
        step = self._step
        self._fingerprint = weights.fingerprint(self._parameters.values())
        if self._scaler is not None:
            step.scale = float(self._scaler.get_scale())
        if step.sampled or (self._stepped_by_hand and self._results.alarms(step)):
            step.parameters = ParameterRows()
            weights.measure(step.parameters, self._parameters.values(), self._notes, scaled=True)
            weights.snapshot(
                step.parameters, [each for each in self._parameters.values() if each.tensor.requires_grad]
            )

    def _weights_changed(self) -> bool:
        before, now = self._fingerprint or [], weights.fingerprint(self._parameters.values())
        return len(before) == len(now) and any(
            old.shape == new.shape and old.device == new.device and not torch.equal(old, new)
            for old, new in zip(before, now, strict=True)
        )

    def _end_by_hand(self) -> None:
        step = self._step
        step.time = time.time()
        if self._fingerprint is not None and self._weights_changed():
            self._stepped_by_hand = True
            step.stepped = {each.name for each in self._parameters.values()}
            if step.parameters is not None:
                weights.measure_updates(step.parameters)
            for parameter in self._parameters.values():
                gradient = parameter.tensor.grad
                parameter.used = None if gradient is None else -1
        if step.sampled and step.parameters is None:
            step.parameters = ParameterRows()
        self._end_step()

    # Steps

    def _settle(self) -> None:
        """End the step, if its update is done."""
        if self._step.optimizers:
            if self._updating is None:
                self._end_step()
        elif self._fingerprint is not None and not self._told_of_steps:
            # Weights that are NaN already look the same after any update.
            if self._weights_changed() or (self._stepped_by_hand and self._results.sick):
                self._end_by_hand()

    def _end_step(self) -> None:
        step = self._last = self._step
        try:
            self._fingerprint = None
            for trip in self._forward.end_pass() if step.trips else ():
                self._join(trip)
            step.trips.sort(key=lambda trip: trip.first_node)
            if step.parameters is not None:
                self._complete_parameters(step.parameters)
            if step.sampled and not any(trip.calls[1:] or not trip.site.root for trip in step.trips):
                self._check_sight()
            self._forward.step_ended()
            self._suspects.step_ended(step)
            self._results.add(step)
            now = time.perf_counter(), self.turn.elapsed()
            self._schedule.ended(
                step.number, step.optimizers, step.sampled, now[0] - self._mark[0], now[1] - self._mark[1]
            )
            self._mark = now
        finally:
            self._last = OpenStep(
                step.number, False, backwards=step.backwards, optimizers=step.optimizers, stepped=step.stepped
            )
            self._begin_step(step.number + 1)

    def _complete_parameters(self, rows: ParameterRows) -> None:
        idle = [each for each in self._parameters.values() if Key(each.name, "weight") not in rows.rows]
        weights.measure(rows, idle, self._notes, scaled=False, gradients=False)
        held = {
            id(p)
            for each in self._optimizers.values()
            for group in each.param_groups
            for p in group["params"]
        }
        for key, parameter in self._parameters.items():
            if row := rows.rows.get(Key(parameter.name, "weight")):
                row.facts["optimized"] = key in held or not self._optimizers

    def _check_sight(self) -> None:
        layers = [site for site in self._sites.by_name.values() if site.selected and not site.root]
        if (
            (not self._step.trips or layers)
            and not any(site.ran for site in layers)
            and self._step.optimizers
        ):
            self._notes.add("capture", BLIND, loud=True)

    def _begin_step(self, number: int) -> None:
        sampled = self._schedule.samples(number, curious=self._results.curious)
        self._step = OpenStep(number, sampled)
        self._notes.step, self._forward.measuring = number, sampled
        if sampled and self._surveyed:
            self._survey()
        self.structure.begin_step(sampled)
        if sampled or self.structure.tracing:
            self._sites.attach_all()
        else:
            self._sites.attach_few()

    def _survey(self) -> None:
        """Take note of modules and parameters that were added or replaced."""
        self._surveyed = True
        if (model := self._model()) is None:
            return
        modules = names.named_modules(model)
        self._parameters = weights.parameters_of(
            names.named_parameters(modules), self._parameters, self._selects
        )
        self._suspects.parameters = self._parameters
        if not self._step.trips and self._sites.follow(modules):
            shown = {name: module for name, module in modules.items() if not name or self._selects(name)}
            self.structure.follow(model, shown)

    def renumber(self, number: int) -> None:
        """The next update is step `number`, as a trainer that keeps its own count says."""
        if self.active and number != self._step.number + bool(self._step.optimizers):
            with self.turn, Unseen():
                self._settle()
                if self._step.trips:
                    self._step.number = number
                else:
                    self._begin_step(number)

    def flush(self) -> None:
        """Hand over every step whose update is done."""
        with self.turn, Unseen():
            if not self._forward.stack.calls and not self._in_backward:
                self._settle()
                if self._every_pass and self._step.trips and not self._step.optimizers:
                    self._end_by_hand()
            self._results.drain()

    def set_active(self, active: bool) -> None:
        if self.active and not active:
            self.flush()
            self._forward.end_pass()
        self.active = active

    def forked(self) -> None:
        self.active = False

    def close(self) -> None:
        try:
            if self.active:
                self.flush()
                self._report_fatal_pass()
        finally:
            self.active = False
            optimizers.stop_listening(self)
            self._forward.step_ended()
            self.structure.discard()
            self._sites.remove()
            self._parameters.clear()
            self._step = OpenStep(self._step.number, False)
            self._fingerprint = self._backward_root = self._updating = self._scaling = None

    def _report_fatal_pass(self) -> None:
        """A loop that stops at a NaN never reaches the update, and that step is the one to explain."""
        with self.turn, Unseen():
            latest = self._forward.latest
            if latest is not None and (module := latest.site.module()) is not None and module.training:
                self._join(latest)
            step = self._step
            if step.trips and not steps.vitals(step, steps.read_now).finite:
                self.structure.commit()
                self._end_by_hand()
                self._results.drain()
