"""Module nodes: counts, aliases, attributes, repeats, ids, and growth over time."""

import cProfile
import gc
import pstats
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchspace_track
from torchspace_track.graph import assemble
from torchspace_track.recording import documents

from .support import check_well_formed, graph_of, lin, links, net, only, ops, trained_graph


def block():
    return net(lambda self, x: x + self.fc(x), fc=lin())


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Embedding(10, 4), lin().requires_grad_(False), nn.Linear(4, 10, bias=False))
    model[2].weight = model[0].weight
    graph = graph_of(model, torch.tensor([1, 2]))
    root, head = only(graph, ""), only(graph, "2")
    assert (root.own_parameters, root.total_parameters, root.trainable_parameters) == (0, 60, 40)
    assert (head.own_parameters, head.parameters) == (40, {"0.weight": (10, 4)})


def test_a_shared_module_has_aliases_and_a_node_per_call():
    shared = lin()
    graph = graph_of(nn.Sequential(shared, nn.Sequential(shared)))
    assert only(graph, "0").aliases == ("1.0",)
    assert only(graph, "0#1").parent == only(graph, "1").id
    assert only(graph, "").total_parameters == 20


def test_lazy_layers_are_counted_once_they_have_shapes():
    graph = graph_of(nn.Sequential(nn.LazyLinear(3)))
    assert (only(graph, "0").type, only(graph, "").total_parameters) == ("Linear", 15)


def test_attributes_leave_out_properties_data_paths_and_credentials():
    class Layer(nn.Linear):
        @property
        def trainer(self):
            raise AssertionError("a property was evaluated")

    class Loud:
        def __repr__(self):
            raise AssertionError("user code was run")

    layer = Layer(4, 4)
    vars(layer).update(
        *[
            dict.fromkeys(
                ["api_key", "hfToken", "db_password", "AWS_SECRET", "auth_header", "tokens"], "MARKED"
            )
        ],
        pin=1234,
        hub="hf_" + "MARKED" * 3,
        checkpoint="/home/me/MARKED.pt",
        windows="C:\\MARKED",
        config={"key": "MARKED"},
        table=torch.tensor([1234.0]),
        values=[1234.0] * 50,
        loud=Loud(),
        pad_token_id=0,
        num_key_value_heads=2,
        activation=F.gelu,
    )
    graph = graph_of(nn.Sequential(layer))
    assert only(graph, "0").attributes == {
        "in_features": "4",
        "out_features": "4",
        "pad_token_id": "0",
        "num_key_value_heads": "2",
        "activation": "gelu",
    }
    assert "/" not in "".join(node.source for node in graph.nodes)


def test_no_value_from_a_tensor_becomes_an_attribute_of_an_op():
    model = net(lambda self, x: self.a(x).softmax(dim=-1) * x[0, 0].item(), a=lin())
    graph = graph_of(model, torch.full((2, 4), 987.0))
    assert only(graph, "softmax").attributes == {"dim": "-1"}
    assert "987" not in documents.dumps(graph)


def test_collect_attributes_false():
    model = net(lambda self, x: self.a(x).softmax(-1), a=lin())
    graph = trained_graph(model, lambda step: model(torch.randn(2, 4)).sum(), collect_attributes=False)
    assert ops(graph) == ["softmax"]
    assert not any(node.attributes for node in graph.nodes)


def test_the_turns_of_a_loop_are_marked_as_repeats():
    def forward(self, x):
        for _ in range(3):
            x = self.act(self.cell(x)).sin()
        return self.act(x).sin()

    graph = graph_of(net(forward, cell=lin(), act=nn.Tanh()))
    assert [only(graph, name).repeat_of for name in ("cell", "cell#1", "cell#2")] == [None] + [
        only(graph, "cell").id
    ] * 2
    assert only(graph, "act#2").repeat_of == only(graph, "act").id
    assert only(graph, "act#3").repeat_of is None
    assert [node.repeat_of is not None for node in graph.nodes if node.name == "sin"] == [
        False,
        True,
        True,
        False,
    ]


def test_like_siblings_form_a_series():
    def forward(self, x):
        for each in self.blocks:
            x = each(x)
        return self.q(x) * self.k(x)

    graph = graph_of(net(forward, blocks=nn.ModuleList(block() for _ in range(3)), q=lin(), k=lin()))
    first = only(graph, "blocks.0").id
    assert {node.name: node.series for node in graph.nodes if node.series} == {
        f"blocks.{i}": first for i in range(3)
    }
    assert only(graph, "blocks.1").parent == only(graph, "blocks").id


def test_ids_do_not_depend_on_the_run_or_the_batch():
    graphs = [graph_of(nn.Sequential(block(), block()), torch.randn(rows, 4)) for rows in (2, 5)]
    assert [node.id for node in graphs[0].nodes] == [node.id for node in graphs[1].nodes]
    assert graphs[0].edges == graphs[1].edges


@pytest.mark.parametrize("every", [1, 100, "auto"])
@pytest.mark.parametrize("late_steps", [(7, 8), (3, 13)])
def test_a_late_branch_joins_and_an_unused_one_is_marked(every, late_steps):
    def forward(self, x, late):
        return self.head(self.late(x).cos() if late else self.early(x).sin())

    model = net(forward, early=lin(), late=lin(), never=lin(), head=lin())
    graph = trained_graph(
        model, lambda step: model(torch.randn(2, 4), step in late_steps).sum(), 15, every=every
    )
    check_well_formed(graph)
    assert {"x>early", "sin>head", "x>late", "late>cos", "cos>head"} <= links(graph)
    assert [node.name for node in graph.nodes if not node.ran] == ["never"]


def test_a_branch_that_ran_once_is_marked_as_run():
    model = net(lambda self, x, late: self.late(self.a(x)) if late else self.a(x), a=lin(), late=lin())
    graph = trained_graph(model, lambda step: model(torch.randn(2, 4), step == 2).sum(), 4, every=100)
    check_well_formed(graph)
    assert (only(graph, "late").ran, only(graph, "late").parent) == (True, only(graph, "").id)


def test_validation_passes_stay_out_of_the_graph():
    model = net(lambda self, x: self.a(x) if self.training else self.a(x).softmax(-1), a=lin())

    def loss(step):
        with torch.no_grad():
            model.eval()(torch.randn(7, 4))
        return model.train()(torch.randn(2, 4)).sum()

    graph = trained_graph(model, loss, 2)
    assert ops(graph) == []
    assert only(graph, "a").outputs[0].shape == (2, 4)


def test_a_chain_longer_than_the_recursion_limit():
    length = sys.getrecursionlimit() + 100

    def forward(self, x):
        for _ in range(length):
            x = x.sin()
        return self.a(x)

    model = net(forward, a=lin())
    ir = torchspace_track.view(model, input_size=(1, 4)).ir
    assert len(ir["edges"]) == length + 2


def test_past_the_limit_the_graph_drops_to_modules_and_says_so(monkeypatch):
    monkeypatch.setattr(assemble, "MAX_OPS", 2)
    graph = graph_of(nn.Sequential(block(), block(), block()))
    check_well_formed(graph)
    assert ops(graph) == []
    assert "limit is 2" in graph.reduced
    assert {"input>0.fc", "0.fc>1.fc", "0.fc>2.fc", "2.fc>output"} <= links(graph)


def test_work_is_linear_in_the_number_of_modules():
    def calls(blocks):
        model, profile = nn.Sequential(*(block() for _ in range(blocks))), cProfile.Profile()
        profile.runcall(lambda: torchspace_track.view(model, input_size=(1, 4)).ir)
        return pstats.Stats(profile).total_calls

    calls(1)  # imports and caches
    assert calls(300) < 10.5 * calls(30)


def test_no_activation_is_kept_alive():
    alive = []

    def forward(self, x):
        h = self.a(x).sin()
        reference = weakref.ref(h.untyped_storage())
        h = h + 1
        alive.append(reference() is not None)
        return self.b(h)

    gc.disable()
    try:
        assert ops(graph_of(net(forward, a=lin(), b=lin()))) == ["sin", "add"]
    finally:
        gc.enable()
    assert alive == [False]


def test_the_users_own_dispatch_mode_sees_the_same():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(2, 4))
        return counter.get_total_flops()

    model = block()
    expected = flops(model)
    with torchspace_track.trace(model) as run:
        assert flops(model) == expected
    assert ops(run.recording.graph) == ["add"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_forward_pass_that_raises_leaves_nothing_behind(error):
    def forward(self, x, fail):
        h = self.a(x).sin()
        if fail:
            raise error
        return self.b(h)

    model = net(forward, a=lin(), b=lin())

    def loss(step):
        if step == 0:
            with pytest.raises(error):
                model(torch.randn(2, 4), True)
        return model(torch.randn(2, 4), False).sum()

    assert links(trained_graph(model, loss, 2, every=1)) == {"x>a", "a>sin", "sin>b", "b>output"}
    assert torch._C._len_torch_dispatch_stack() == 0
