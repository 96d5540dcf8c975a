"""Remembers which events made the values in each tensor, without keeping any tensor alive."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .dispatch import memory_of
from .events import Event, standing


@dataclass
class _Memory:
    """A storage, which views share. As in autograd, a write into one view counts for all of them."""

    events: list[Event]  # its maker, or its last writer
    written: int = -1  # when
    overwritten: set[Event] = field(default_factory=set)  # already upstream of the last writer


class Flow:
    def __init__(self) -> None:
        self._tensors = WeakIdKeyDictionary()  # -> (events, when)
        self._memories = WeakIdKeyDictionary()  # -> _Memory
        self._clock = count()

    def makers(self, tensors: Iterable[Tensor]) -> list[Event]:
        return standing(event for tensor in tensors for event in self._makers(_plain(tensor)))

    def made(self, tensor: Tensor, events: list[Event]) -> None:
        tensor = _plain(tensor)
        self._tensors[tensor] = (events, next(self._clock))
        self._memories.setdefault(memory_of(tensor), _Memory(events))

    def wrote(self, tensor: Tensor, event: Event) -> None:
        memory = self._memories.setdefault(memory_of(_plain(tensor)), _Memory([]))
        memory.overwritten.update(memory.events, event.feeds)
        memory.events, memory.written = [event], next(self._clock)

    def knows(self, tensor: Tensor) -> bool:
        """Whether this very tensor was seen, and not just another view of its storage."""
        return _plain(tensor) in self._tensors

    def _makers(self, tensor: Tensor) -> list[Event]:
        memory: _Memory = self._memories.get(memory_of(tensor)) or _Memory([])
        if tensor not in self._tensors:
            return memory.events
        events: list[Event]
        events, when = self._tensors[tensor]
        if when > memory.written:
            return events
        return [*(event for event in events if event not in memory.overwritten), *memory.events]


def _plain(tensor: Tensor) -> Tensor:
    """Under vmap and grad, hooks see wrappers of the tensors that operators see."""
    return torch.func.debug_unwrap(tensor)
