"""Keeps the graph of one model up to date with the calls that capture reports."""

import weakref
from typing import Any

from torch import nn

from ..recording.graph import Graph
from .assemble import Assembly
from .dispatch import Arguments, OpListener, unseen
from .events import Event
from .modules import survey
from .tracer import Tracer


class GraphBuilder:
    """Holds no strong reference to the model, a module or a tensor."""

    def __init__(self, model: nn.Module, *, collect_attributes: bool, names: dict[str, nn.Module]) -> None:
        self._model = weakref.ref(model)
        self._hooked = weakref.WeakValueDictionary(names)
        self._attributes = collect_attributes
        self._assembly = Assembly(survey(model, names, collect_attributes))
        self._listener = OpListener()
        self._passes: list[Tracer] = []
        self._sighted: dict[tuple[str, int], Event] = {}
        self._graph: Graph | None = None

    def enter(self, name: str, call: int, module: nn.Module, args: Arguments, kwargs: dict[str, Any]) -> None:
        """A call begins in a traced step."""
        if not self._passes or (not self._passes[-1].open and (name, call) in self._passes[-1].calls):
            self._passes.append(Tracer(self._attributes))
        with unseen():
            self._passes[-1].enter(name, call, module, args, kwargs)
        self._listen()

    def leave(self, name: str, call: int, module: nn.Module, output: Any) -> None:
        if not self._passes or not self._passes[-1].open:
            return  # it was discarded while it ran
        try:
            with unseen():
                self._passes[-1].leave(module, output)
        finally:
            self._listen()

    def sighted(self, name: str, call: int) -> None:
        """A call ran untraced. It stands in the graph, without edges, until a traced step knows better."""
        if (name, call) not in self._sighted and not self._assembly.has(name, call):
            self._sighted[name, call] = Event("module", name, call=call)
            self._graph = None

    def commit(self) -> None:
        """The calls traced since the last commit or discard were training, and join the graph."""
        passes, error = self._passes, self._listener.error
        self.discard()
        if error is not None:
            raise error
        for tracer in passes:
            self._assembly.merge(tracer.finish())
            self._graph = None

    def discard(self) -> None:
        self._listener.listen(None)
        self._passes, self._listener.error = [], None

    @property
    def graph(self) -> Graph:
        """The same object for as long as nothing changes."""
        if self._graph is None:
            model = self._model()
            if model is not None and any(entry.lazy for entry in self._assembly.modules.values()):
                self._assembly.modules = survey(model, self._hooked, self._attributes)
            assembly = self._assembly
            if unlinked := [event for key, event in self._sighted.items() if not assembly.has(*key)]:
                assembly = assembly.copy()
                assembly.merge(unlinked)
            self._graph = assembly.graph()
        return self._graph

    def _listen(self) -> None:
        tracer = self._passes[-1]
        self._listener.listen(tracer.op if tracer.follows_ops else None)
