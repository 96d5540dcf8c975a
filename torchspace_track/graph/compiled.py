"""Follows data flow through torch.compile, where no op can be seen as it runs.

Dynamo's FX graph holds the ops, and capture's taps mark the module calls among them. We read it on its way
to the compiler. When the compiled code has run, it is replayed with the real inputs and outputs, which links
it to eager code and to other graphs. The graph's use of dynamo's private API is all in `follow`.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx
from torch._dynamo import symbolic_convert

from .script import Script, Values, read

Replay = Callable[["Run"], None]


@dataclass
class Run:
    """One run of a compiled graph."""

    script: Script | Exception
    taps: int = 0  # how many have fired
    replays: dict[Replay, None] = field(default_factory=dict)  # to be called when it is over
    real: dict[int, Tensor] = field(default_factory=dict)  # its inputs and outputs, by their numbers


class _Current(threading.local):
    run: Run | None = None


current = _Current()


def follow() -> None:
    """Called by a tap that is being traced: have the FX graph pass through us."""
    tracing = getattr(symbolic_convert.tls, "current_tx", None)
    if tracing is not None and not isinstance(tracing.output.compiler_fn, _Backend):
        tracing.output.compiler_fn = _Backend(tracing.output.compiler_fn)


def count_tap() -> None:
    if current.run is not None:
        current.run.taps += 1


class _Backend:
    """The user's backend, which gets the same graph as without us."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def __call__(self, module: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        script: Script | Exception
        try:
            script = read(module)
        except Exception as error:  # the builder reports it, under a guard
            script = error.with_traceback(None)
        compiled = self._backend(module, example_inputs)

        def run_compiled(*inputs: Any) -> Any:
            outer, run = current.run, Run(script)
            current.run = run
            try:
                outputs = compiled(*inputs)
            finally:
                current.run = outer
            if run.replays and isinstance(script, Script):
                _bind([script.outputs, script.inputs], [outputs, inputs], run.real)
            for replay in run.replays:
                replay(run)
            return outputs

        return run_compiled


def _bind(numbers: Values, value: Any, real: dict[int, Tensor]) -> None:
    if isinstance(numbers, int) and isinstance(value, Tensor):
        real[numbers] = value
    elif isinstance(numbers, list) and isinstance(value, (tuple, list)):
        for number, each in zip(numbers, value, strict=False):
            _bind(number, each, real)
