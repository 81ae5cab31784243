"""Merges reshards into buckets, each of which travels as one collective."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from graphlib import TopologicalSorter

from mpipar._compiler.simplify import base
from mpipar._compiler.steps import Step
from mpipar._ir.graph import Purpose, Role

_BUCKET_BYTES = 1 << 21
_PARAMETER_BUCKET_BYTES = 1 << 19, 1 << 24
_PARAMETER_BUCKETS = 16
"""A bucket of split parameters holds this share of them, within the bounds above. A rank has a few such at a time."""


def in_marked_buckets(steps: Sequence[Step]) -> list[Step]:
    """Merge the reshards that the partitioner has marked as independent, in the order in which they become ready."""
    position = {node: index for index, step in enumerate(steps) for node in step.outputs}
    similar = defaultdict(list)
    for step in steps:
        if step.legs and step.anchor.bucket:
            similar[step.anchor.bucket, _form(step)].append(step)
    gone = set()
    for members in similar.values():
        members.sort(key=lambda step: position.get(base(step.inputs[0]), -1))
        bucket, size = members[0], held_bytes(members[0])
        for step in members[1:]:
            if size >= _BUCKET_BYTES:
                bucket, size = step, held_bytes(step)
                continue
            size += held_bytes(step)
            gone.add(step)
            _merge(bucket, step)
    return [step for step in steps if step not in gone]


def in_parameter_buckets(steps: Sequence[Step], needs: Mapping[Step, Sequence[Step]]) -> list[Step]:
    """Merge the gathers of split parameters that follow each other, and so too the reductions of their gradients."""
    members = [step for step in steps if _moves_split_parameter(step)]
    if len(members) < 2:
        return list(steps)
    generation = _generations(set(members), needs)
    gathers = {base(step.inputs[0]): held_bytes(step) for step in members if step.legs[0].kind == "all_gather"}
    least, most = _PARAMETER_BUCKET_BYTES
    limit = min(max(sum(gathers.values()) // _PARAMETER_BUCKETS, least), most)
    filling: dict[Hashable, tuple[Step, int]] = {}
    gone = set()
    for step in members:
        key = generation[step], step.anchor.purpose, step.scope, _form(step)
        bucket, size = filling.get(key, (step, 0))
        if bucket is step or size + held_bytes(step) > limit:
            filling[key] = step, held_bytes(step)
        else:
            filling[key] = bucket, size + held_bytes(step)
            gone.add(step)
            _merge(bucket, step)
    return [step for step in steps if step not in gone]


def held_bytes(step: Step) -> int:
    """The memory that a collective keeps while it is under way."""
    return sum(max(leg.source.block_bytes, leg.target.block_bytes) for leg in step.legs)


def _moves_split_parameter(step: Step) -> bool:
    if not step.legs or step.anchor.bucket:
        return False
    is_gather = step.legs[0].kind == "all_gather" and step.outputs[0].role is Role.PARAMETER
    return is_gather or step.anchor.purpose in (Purpose.PARAMETER, Purpose.GRADIENT)


def _generations(members: set[Step], needs: Mapping[Step, Sequence[Step]]) -> dict[Step, int]:
    """The most members on any path to each step. Merging members with equal counts can make no cycle."""
    counts: dict[Step, int] = {}
    for step in TopologicalSorter(needs).static_order():
        counts[step] = max((counts[need] + (need in members) for need in needs[step]), default=0)
    return counts


def _form(step: Step) -> Hashable:
    """What the legs of one bucket have in common."""
    leg = step.legs[0]
    return leg.kind, leg.source.dtype, leg.source.layout.grid, leg.target.layout.grid, leg.source.layout.real_pending


def _merge(bucket: Step, step: Step) -> None:
    bucket.nodes, bucket.inputs = bucket.nodes + step.nodes, bucket.inputs + step.inputs
    bucket.outputs, bucket.legs = bucket.outputs + step.outputs, bucket.legs + step.legs
