"""Shortens the runs of repeated blocks in a graph, so that planning takes no longer for 48 blocks than for 5.

A shortened graph has the types of the whole one but other values. It is only ever planned, never run.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpipar._auto.loss import Loss
from mpipar._ir.graph import Graph, Node, Value

_KEPT = 2
"""Blocks that are kept of each run. One more shows what each further one adds, buckets and prefetching included."""
_FEWEST_BLOCKS = 2 * _KEPT + 3
_LEAST_SAVING = 0.15
"""Each length of run costs another plan, so it must be worth this share of the nodes."""


class _Run(NamedTuple):
    """So many `blocks` of `period` nodes each."""

    start: int
    period: int
    blocks: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.blocks


def folded(loss: Loss, layouts: Mapping[Value, Hashable]) -> Iterator[tuple[int, Loss]]:
    """Short losses with weights: a figure that is linear in the blocks is the weighted sum of theirs.

    Blocks count as equal if they make the same calls on inputs with the same `layouts`.
    """
    runs = _runs(_tokens(loss.graph, layouts))
    savings: Counter[int] = Counter()
    for run in runs:
        savings[run.blocks] += run.period * (run.blocks - _KEPT)
    counts = [count for count, saved in savings.items() if saved >= _LEAST_SAVING * len(loss.graph.nodes)]
    runs = [run for run in runs if run.blocks in counts]
    yield 1 - sum(count - _KEPT for count in counts), _shortened(loss, dict.fromkeys(runs, _KEPT))
    for count in counts:
        yield count - _KEPT, _shortened(loss, {run: _KEPT + (run.blocks == count) for run in runs})


def _tokens(graph: Graph, layouts: Mapping[Value, Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}

    def token(node: Node) -> int:
        request, values = node.op, (*node.inputs, *node.results)
        types = tuple((x.shape, x.dtype, x.tracked, layouts.get(x)) for x in values)
        key = request.name, node.origin.where, request.stage, request.recomputing is None, types
        return numbers.setdefault(key, len(numbers))

    return np.array([*map(token, graph.nodes)], np.int64)


def _runs(tokens: np.ndarray) -> list[_Run]:
    """Runs that do not overlap, the longest first. A period is tried if equal tokens often lie that far apart."""
    order = np.argsort(tokens, kind="stable")
    gaps, times = np.unique(np.diff(order)[np.diff(tokens[order]) == 0], return_counts=True)
    found = []
    for period in gaps[times >= _FEWEST_BLOCKS - 1].tolist():
        edges = np.flatnonzero(np.diff(tokens[:-period] == tokens[period:], prepend=False, append=False))
        found += [_Run(start, period, (stop - start) // period + 1) for start, stop in edges.reshape(-1, 2).tolist()]
    chosen: list[_Run] = []
    for run in sorted((x for x in found if x.blocks >= _FEWEST_BLOCKS), key=lambda x: x.period * (_KEPT - x.blocks)):
        if all(run.stop <= other.start or other.stop <= run.start for other in chosen):
            chosen.append(run)
    return chosen


def _shortened(loss: Loss, kept: Mapping[_Run, int]) -> Loss:
    """Without the last blocks of each run. What used one of their results gets that of a block that is kept."""
    if not kept:
        return loss
    graph, dropped = loss.graph, set[int]()
    stand_ins: dict[Value, Value] = {}
    for run, count in kept.items():
        for at in range(run.start + count * run.period, run.stop):
            block, offset = divmod(at - run.start, run.period)
            twin = graph.nodes[run.start + max(block - run.blocks + count, 0) * run.period + offset]
            stand_ins.update(zip(graph.nodes[at].results, twin.results))
            dropped.add(at)
    nodes = [_rewired(node, stand_ins) for at, node in enumerate(graph.nodes) if at not in dropped]
    used = {x for node in nodes for x in node.inputs}.union(graph.outputs[len(loss.writes) :])
    writes = [(at, old) for at, old in loss.writes.items() if old in used or graph.outputs[at] not in stand_ins]
    outputs = [*(graph.outputs[at] for at, _ in writes), *graph.outputs[len(loss.writes) :]]
    used.update(outputs, (old for _, old in writes if old is not None))
    short = Graph([x for x in graph.inputs if x in used], nodes, _replaced(outputs, stand_ins))
    return loss._replace(graph=short, writes={at: old for at, (_, old) in enumerate(writes)})


def _rewired(node: Node, stand_ins: Mapping[Value, Value]) -> Node:
    twin = Node(node.op, tuple(_replaced(node.inputs, stand_ins)), node.origin, node.serial)
    twin.results = node.results
    return twin


def _replaced(values: Sequence[Value], stand_ins: Mapping[Value, Value]) -> list[Value]:
    return [stand_ins.get(x, x) for x in values]
