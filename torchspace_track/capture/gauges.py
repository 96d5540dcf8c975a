"""The few norms that are taken on every step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from . import internals, moments, tensors

Number = float | Tensor  # a tensor stays on its device until the step is read back

ONE_GO = 1 << 20  # elements; over many more, one float32 norm on the CPU is percents wrong
OUTPUT_IN_FULL = 1 << 22  # a language model's logits cost more to read than the check may
OUTPUT_SAMPLE = 1 << 15


class Gauge(NamedTuple):
    norm: Number
    numel: int


class Norms(NamedTuple):
    """Norms of gradients on one device."""

    names: list[str]
    values: Tensor
    scaled: bool  # whether they still carry the loss scale


def gauge(tensor: Tensor, *, estimate: bool = False) -> Gauge | None:
    """The norm of a model's input, output or output gradient. Masks of -inf are left out, on the host."""
    try:
        values = tensors.stored_values(tensor)
    except tensors.Unmeasurable:
        return None
    if not values.is_floating_point() or not (count := values.numel()):
        return None
    if estimate and count > OUTPUT_IN_FULL:
        values = next(moments.flat_chunks(values, count))[:: moments.sample_stride(count, OUTPUT_SAMPLE)]
        count = len(values)
    if not tensors.on_host(values):
        return Gauge(norm(values), count)
    size = norm(values).item()
    if size == math.inf:  # the squares may just have overflowed
        size = vector_norm(values.double().nan_to_num(math.nan, math.inf, 0.0)).item()
    return Gauge(size, count)


def norm(values: Tensor) -> Tensor:
    if values.numel() > ONE_GO and values.is_cpu:
        values = torch.stack([norm(chunk) for chunk in moments.flat_chunks(values, ONE_GO)])
    elif values.element_size() == 1:
        values = values.float()
    result: Tensor = vector_norm(values, dtype=torch.float32 if values.element_size() < 4 else None)
    return result


def gradient_norms(named: Sequence[tuple[str, Tensor]], *, scaled: bool) -> list[Norms]:
    """Ordinary gradients share one multi-tensor op."""
    together: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    apart: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, gradient in named:
        if (
            type(gradient) is Tensor
            and gradient.dtype is torch.float32
            and gradient.layout is torch.strided
            and (gradient.numel() <= ONE_GO or gradient.is_cuda)
        ):
            together[gradient.device][name] = gradient
        elif not gradient.is_meta:
            apart[gradient.device][name] = tensors.stored_values(gradient)
    found = []
    for group in together.values():
        found.append(Norms(list(group), torch.stack(tuple(internals.norms(list(group.values())))), scaled))
    for group in apart.values():
        found.append(Norms(list(group), torch.stack([norm(values) for values in group.values()]), scaled))
    return found
