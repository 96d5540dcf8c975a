"""Drives a GraphBuilder from plain hooks, and reads graphs as short strings."""

from collections import Counter, defaultdict
from contextlib import contextmanager

import torch

from torchspace_track.graph.builder import GraphBuilder


@contextmanager
def traced(model, attributes=True):
    """Everything that runs in the block is one traced step."""
    names = dict(model.named_modules())
    builder = GraphBuilder(model, collect_attributes=attributes, names=names)
    name_of = {id(module): name for name, module in names.items()}
    calls, stack = Counter(), []

    def ours(module):
        return not torch.compiler.is_compiling() and id(module) in name_of and torch._C._current_graph_task_id() == -1

    def enter(module, args, kwargs):
        if ours(module):
            name = name_of[id(module)]
            if name == "":
                calls.clear()
            stack.append((name, calls[name]))
            calls[name] += 1
            builder.enter(*stack[-1], module, args, kwargs)

    def leave(module, args, output):
        if ours(module):
            builder.leave(*stack.pop(), module, output)

    handles = []
    for module in names.values():
        if not isinstance(module, torch.jit.ScriptModule):
            handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            handles.append(module.register_forward_hook(leave, always_call=True))
    try:
        yield builder
        builder.commit()
    finally:
        builder.discard()
        for handle in handles:
            handle.remove()
