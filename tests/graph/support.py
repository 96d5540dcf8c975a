"""Small helpers to make graphs and to read them as short strings."""

from collections import defaultdict

import torch
from torch import nn

import torchspace_track


def net(forward, **children):
    """A module with these children and this `forward`."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, child in children.items():
        setattr(model, name, child)
    return model


def lin(features=4):
    return nn.Linear(4, features)


def graph_of(model, *args, **kwargs):
    """The graph of one real forward pass."""
    with torchspace_track.trace(model) as run:
        model(*(args or [torch.randn(2, 4)]), **kwargs)
    return run.recording.graph


def trained_graph(model, loss, steps=1, **options):
    """The graph of real training steps. `loss` takes the step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with torchspace_track.watch(model, False, **options) as watcher:
        for step in range(steps):
            optimizer.zero_grad()
            loss(step).backward()
            optimizer.step()
    return watcher.recording.graph


def label(node):
    return f"{node.name}#{node.call}" if node.call else node.name


def links(graph):
    """The edges as "source>target", by name."""
    labels = {node.id: label(node) for node in graph.nodes}
    return {f"{labels[edge.source]}>{labels[edge.target]}" for edge in graph.edges}


def only(graph, name):
    (node,) = (node for node in graph.nodes if label(node) == name)
    return node


def ops(graph):
    return [node.name for node in graph.nodes if node.kind == "op"]


def between(edges, labels):
    """Pairs of labelled nodes that a path through unlabelled nodes joins. `labels` maps node to label."""
    targets = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    pairs = set()
    for start, name in labels.items():
        seen, stack = set(), list(targets[start])
        while stack:
            node = stack.pop()
            if node in labels:
                pairs.add((name, labels[node]))
            elif node not in seen:
                seen.add(node)
                stack += targets[node]
    return pairs


def weighted_pairs(graph):
    labels = {node.id: label(node) for node in graph.nodes if node.own_parameters and node.ran}
    return between([(edge.source, edge.target) for edge in graph.edges], labels)


def check_well_formed(graph):
    seen = {None}
    for node in graph.nodes:
        assert node.id not in seen, f"{node.id} stands twice"
        assert node.parent in seen, f"{node.id} precedes its parent"
        assert node.repeat_of in seen
        seen.add(node.id)
        assert node.series in seen
    assert all(edge.source in seen and edge.target in seen for edge in graph.edges)
    assert all(edge.source != edge.target for edge in graph.edges)
