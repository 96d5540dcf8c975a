"""A compiled model has the graph of the same model run eagerly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from .support import check_well_formed, lin, links, net, only, trained_graph


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, input):
        return input + self.act(self.fc(input)).t().t()


class Net(nn.Module):
    def __init__(self, breaks=False, checkpoints=False):
        super().__init__()
        self.stem, self.blocks, self.head = (
            nn.Linear(4, 8),
            nn.ModuleList([Block(), Block()]),
            nn.Linear(8, 2),
        )
        self.breaks, self.checkpoints = breaks, checkpoints

    def forward(self, input):
        h, skip = F.gelu(self.stem(input)).chunk(2, -1)
        h = h.contiguous()
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=False) if self.checkpoints else block(h)
        if self.breaks:
            torch._dynamo.graph_break()
        out = torch.zeros(len(h), 8)
        out[:, :4] = h
        out += torch.cat([h, skip], dim=1)
        return self.head(out)


def shape_of(graph):
    check_well_formed(graph)
    nodes = [
        (node.id, node.parent, node.outputs, node.source if node.kind == "op" else "") for node in graph.nodes
    ]
    return nodes, set(graph.edges)


def graph_under(run, model, steps=2):
    return trained_graph(model, lambda step: run(torch.randn(3, 4)).sum(), steps)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("backend", "options", "dynamic"),
    [
        ("aot_eager", {}, False),
        ("aot_eager", {"checkpoints": True}, False),
        ("eager", {}, True),
        ("aot_eager", {"breaks": True}, False),
        pytest.param("inductor", {}, False, marks=pytest.mark.slow),
    ],
)
def test_the_whole_model_compiled(backend, options, dynamic):
    model = Net(**options)
    expected = shape_of(graph_under(model, model))
    compiled = torch.compile(model, backend=backend, fullgraph=not model.breaks, dynamic=dynamic)
    assert shape_of(graph_under(compiled, model)) == expected


def test_blocks_compiled_one_by_one_share_one_compile():
    model, counter = Net(), CompileCounterWithBackend("aot_eager")
    expected = shape_of(graph_under(model, model))
    for block in model.blocks:
        block.compile(backend=counter, fullgraph=True)
    assert shape_of(graph_under(model, model)) == expected
    assert counter.frame_count == (2 if torch.__version__ < "2.10" else 1)


def test_a_compiled_step_whose_root_is_never_called():
    model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)})
    step = torch.compile(
        lambda x: model.b(model.a(x * 2).sin()).square(), backend="aot_eager", fullgraph=True
    )
    graph = graph_under(step, model)
    assert links(graph) == {"input>a", "a>sin", "sin>b", "b>output"}
    assert only(graph, "sin").parent == only(graph, "").id


@pytest.mark.slow
def test_flow_passes_through_a_compiled_helper():
    fused = torch.compile(lambda h: h.sin() * 2)

    class Helped(nn.Sequential):
        def forward(self, x):
            return self[1](fused(self[0](x)))

    model = Helped(nn.Linear(4, 4), nn.Linear(4, 4))
    assert links(graph_under(model, model)) == {"x>0", "0>compiled", "compiled>1", "1>output"}


def test_a_custom_function_keeps_its_name():
    class Halve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x / 2

        @staticmethod
        def backward(ctx, grad):
            return grad / 2

    model = net(lambda self, x: self.b(Halve.apply(self.a(x))), a=lin(), b=lin())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert {"a>Halve", "Halve>b"} <= links(graph_under(compiled, model))


def test_modules_inside_compiled_control_flow_are_shown_without_edges():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.a(x), lambda x: self.b(x), (x,))

    model = net(forward, a=lin(), b=lin())
    graph = graph_under(torch.compile(model, backend="eager", fullgraph=True), model)
    assert "control flow" in graph.reduced
    assert only(graph, "").ran
