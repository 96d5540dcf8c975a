"""The graph of a model that has not run yet, from a rehearsal."""

from collections import Counter
from typing import Any

from torch import nn

from ..faults import Notes
from ..recording.graph import Graph
from .builder import GraphBuilder
from .examples import Call, Example
from .modules import places
from .rehearsal import rehearse


def preview(model: nn.Module, example: Example, collect_attributes: bool, notes: Notes) -> Graph:
    """Without an example, the graph has only the modules, none of which ran."""
    modules: dict[nn.Module, str] = {}
    for name, module, _ in places(model):
        modules.setdefault(module, name)
    names = {name: module for module, name in modules.items()}
    if not example.given:
        return GraphBuilder(model, collect_attributes=collect_attributes, names=names).graph

    def run(call: Call) -> Graph:
        builder = GraphBuilder(model, collect_attributes=collect_attributes, names=names)
        counts: Counter[nn.Module] = Counter()
        running: list[int] = []

        def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            running.append(counts[module])
            counts[module] += 1
            builder.enter(modules[module], running[-1], module, args, kwargs)

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            builder.leave(modules[module], running.pop(), module, output)

        # The rehearsal removes the hooks. A TorchScript module refuses its own methods, but not these.
        for module in modules:
            nn.Module.register_forward_pre_hook(module, enter, with_kwargs=True, prepend=True)
            nn.Module.register_forward_hook(module, leave, always_call=True)
        try:
            model(*call[0], **call[1])
            builder.commit()
        finally:
            builder.discard()
        return builder.graph

    return rehearse(model, example, run, notes)
