"""Spells a choice as calls of `parallelize`."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from mpipar._auto.candidates import Candidate
from mpipar._auto.problem import Problem
from mpipar._sharding.grid import Grid
from mpipar._sharding.layout import Layout
from mpipar._sharding.placements import Placement, Shard
from mpipar.nn._module import Module
from mpipar.nn._patterns import matching

Plan = dict[str, dict[str, Placement]]


def plan_on(grid: Grid, layouts: Mapping[str, Layout]) -> Plan:
    """For the paths on `grid`. Those that differ only in their numbers share a pattern, if all it matches are alike."""
    cuts: Plan = {
        path: {grid.names[axis]: Shard(dim) for dim, axes in enumerate(x.dims) for axis in axes if x.grid is grid}
        for path, x in layouts.items()
    }
    families = defaultdict(list)
    for path in filter(cuts.get, cuts):
        families[".".join("*" if x.isdecimal() else x for x in glob.escape(path).split("."))].append(path)
    plan = {}
    for pattern, paths in families.items():
        is_alike = len(paths) > 1 and all(cuts[x] == cuts[paths[0]] for x in matching(pattern, cuts))
        plan.update({pattern: cuts[paths[0]]} if is_alike else {glob.escape(path): cuts[path] for path in paths})
    return plan


def script_of(problem: Problem, chosen: Candidate, combine: str | None) -> str:
    """Python that lays `model` out, sets `mesh`, `placements` and `shard_over`, and may wrap `loss_fn`."""
    grid, layouts = chosen.mesh.grid, dict(zip(problem.tensors, problem.space.layouts(chosen)))
    lines = [f"mesh = {_mesh(grid)}", _call("model", "mesh", plan_on(grid, layouts))]
    stages = dict(_stages(problem.model))
    lines += ["modules = dict(model.named_modules())"] * bool(stages or chosen.recomputed)
    for path, stage in stages.items():
        prefix = path + "." * bool(path)
        own = {name.removeprefix(prefix): x for name, x in layouts.items() if name.startswith(prefix)}
        lines += [_call(f"modules[{path!r}]", _mesh(stage, is_whole=False), plan_on(stage, own))]
    lines += [f"placements, shard_over = {_spelled(problem.space.placements(chosen))}, {chosen.shard_over!r}"]
    if chosen.recomputed:
        lines += [f"for block in map(modules.get, {list(problem.blocks)[: chosen.recomputed]}):"]
        lines += ["    block.forward = mp.recompute(block.forward)"]
    if chosen.pieces > 1:
        options = f"combine={combine!r}, schedule={chosen.schedule!r}, split='strided'"
        lines += [f"loss_fn = mp.microbatch(loss_fn, {chosen.pieces}, {options})"]
    return "\n".join(lines)


def _stages(module: Module, path: str = "", outer: Grid | None = None) -> Iterator[tuple[str, Grid]]:
    """The modules that run on other ranks than the module that holds them, outermost first."""
    if module._stage is not None and module._stage is not outer:
        yield path, (outer := module._stage)
    for name, child in module.named_children():
        yield from _stages(child, f"{path}.{name}" if path else name, outer)


def _mesh(grid: Grid, is_whole: bool = True) -> str:
    if is_whole and grid.ranks == tuple(range(grid.size)) and all(name.isidentifier() for name in grid.names):
        return f"mp.make_mesh({', '.join(f'{name}={size}' for name, size in zip(grid.names, grid.shape))})"
    return f"mp.ProcessMesh({np.reshape(grid.ranks, grid.shape).tolist()}, {list(grid.names)})"


def _call(module: str, mesh: str, plan: Plan) -> str:
    entries = "".join(f"\n    {pattern!r}: {_spelled(cuts)}," for pattern, cuts in plan.items())
    return f"mp.parallelize({module}, {mesh}, {{{entries}\n}})" if plan else f"mp.parallelize({module}, {mesh})"


def _spelled(placements: object) -> str:
    return re.sub(r"\b(Shard|Replicate)\(", r"mp.\1(", repr(placements))
