"""The meshes that are tried. Each axis has a role: it cuts one dim of the batch, or the weights."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpipar._sharding.grid import Grid, grid_of
from mpipar._sharding.layout import TensorType

WEIGHTS, STAGES = -1, -2
"""Roles. The others are dims of the batch."""


class Mesh(NamedTuple):
    """A grid, and the role of each axis."""

    grid: Grid
    roles: tuple[int, ...]

    def count(self, role: int) -> int:
        """The number of parts into which it cuts that."""
        return self.grid.count(self.axes(role))

    def axes(self, role: int) -> tuple[int, ...]:
        """Those that have this role."""
        return tuple(axis for axis, own in enumerate(self.roles) if own == role)

    @property
    def batch_parts(self) -> int:
        """The number of blocks of the batch."""
        return math.prod(size for size, role in zip(self.grid.shape, self.roles) if role >= 0)

    @property
    def stages(self) -> int:
        """Those of the user's pipeline, or 1."""
        return self.count(STAGES)

    @property
    def data_axis(self) -> int | None:
        """The longest axis that cuts the batch, over which ZeRO splits."""
        axes = [axis for axis, role in enumerate(self.roles) if role >= 0 and self.grid.shape[axis] > 1]
        return max(axes, key=self.grid.shape.__getitem__, default=None)


class AnyMeshes:
    """All meshes of the world.

    Args:
        hosts: A number for the host of each rank.
        lengths: For each dim of the batch that may be cut, its size.
    """

    def __init__(self, hosts: np.ndarray, lengths: Mapping[int, int]) -> None:
        self._ranks, self._size = np.argsort(hosts, kind="stable"), len(hosts)
        self._per_host = math.gcd(*np.unique(hosts, return_counts=True)[1].tolist())
        self._has_links = bool((hosts != hosts[0]).any())
        self._lengths = {**lengths, WEIGHTS: self._size}

    def starts(self) -> Iterator[Mesh]:
        """All ranks in each role; and a host's, or a few, in each role with the others on the rows."""
        yield self._filled({})
        few = max(n for n in _divisors(self._per_host) if n * n <= self._per_host)
        for role, ranks in itertools.product(self._lengths, (self._size, self._per_host, few)):
            if role:
                yield self._filled({role: _largest_divisor(ranks, self._lengths[role])})

    def near(self, mesh: Mesh) -> Iterator[Mesh]:
        """With a prime factor in another role, or with two axes exchanged, which changes those that cross links."""
        counts = dict(zip(mesh.roles, mesh.grid.shape))
        for giver, taker in itertools.product(counts, self._lengths):
            for prime in _primes(counts[giver]) if giver != taker else ():
                if (taken := counts.get(taker, 1) * prime) <= self._lengths[taker]:
                    moved = counts | {giver: counts[giver] // prime, taker: taken}
                    yield self._mesh(moved if taker in counts else self._in_order(moved))
        for at in range(len(counts) - 1) if self._has_links else ():
            order = [*mesh.roles[:at], mesh.roles[at + 1], mesh.roles[at], *mesh.roles[at + 2 :]]
            yield self._mesh({role: counts[role] for role in order})

    def _filled(self, given: dict[int, int]) -> Mesh:
        counts = Counter(dict.fromkeys(self._lengths, 1) | given)
        for role, length in self._lengths.items():
            counts[role] *= _largest_divisor(self._size // math.prod(counts.values()), length // counts[role])
        counts[WEIGHTS] *= self._size // math.prod(counts.values())
        return self._mesh(counts)

    def _in_order(self, counts: Mapping[int, int]) -> dict[int, int]:
        """The rows first and the weights last: neighbouring ranks lie along the last axis, which talks most."""
        return {role: counts[role] for role in self._lengths if role in counts}

    def _mesh(self, counts: Mapping[int, int]) -> Mesh:
        counts = {role: count for role, count in counts.items() if count > 1} or {0 if 0 in counts else WEIGHTS: 1}
        is_one_of_many = sum(role > 0 for role in counts) > 1
        names = tuple({0: "dp", WEIGHTS: "tp"}.get(x, f"sp{x}" if is_one_of_many else "sp") for x in counts)
        return Mesh(grid_of(self._ranks.reshape(tuple(counts.values())), names), tuple(counts))


class GivenMesh:
    """The mesh on which the user has laid parameters out, with any roles for its axes.

    Args:
        grid: The mesh.
        roles: Those to start from. That of a pipeline stays.
        lengths: For each dim of the batch that may be cut, its size.
    """

    def __init__(self, grid: Grid, roles: tuple[int, ...], lengths: Mapping[int, int]) -> None:
        self._first, self._roles = Mesh(grid, roles), [*lengths, WEIGHTS]

    def starts(self) -> Iterator[Mesh]:
        """The one that was given."""
        yield self._first

    def near(self, mesh: Mesh) -> Iterator[Mesh]:
        """With another role for one axis."""
        for (axis, old), new in itertools.product(enumerate(mesh.roles), self._roles):
            if old != STAGES and mesh.grid.shape[axis] > 1:
                yield mesh._replace(roles=(*mesh.roles[:axis], new, *mesh.roles[axis + 1 :]))


def meshes_for(pinned: Sequence[TensorType], hosts: np.ndarray, lengths: Mapping[int, int]) -> AnyMeshes | GivenMesh:
    """The mesh that holds most of the `pinned` tensors, or that their stages make together; or else any."""
    sizes: Counter[Grid] = Counter()
    for type in pinned:
        sizes[type.layout.grid] += type.size
    whole = next((grid for grid, _ in sizes.most_common() if grid.size == len(hosts)), None)
    stages = [grid for grid in sizes if grid.size < len(hosts)]
    ranks = [rank for grid in stages for rank in grid.ranks]
    if sorted(ranks) == [*range(len(hosts))] and len({(grid.shape, grid.names) for grid in stages}) == 1:
        name = next(x for x in ("pp", "stage", "_".join(stages[0].names) + "_") if x not in stages[0].names)
        grid = grid_of(np.reshape(ranks, (-1, *stages[0].shape)), (name, *stages[0].names))
        first = [STAGES]
    elif whole is not None:
        grid, first = whole, []
    else:
        return AnyMeshes(hosts, lengths)
    cut = {type.layout.grid.names[axis] for type in pinned for axis in type.layout.cut_axes}
    roles = [WEIGHTS if name in cut or not lengths else min(lengths) for name in grid.names[len(first) :]]
    return GivenMesh(grid, (*first, *roles), lengths)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _primes(number: int) -> list[int]:
    return [n for n in _divisors(number) if len(_divisors(n)) == 2]


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in _divisors(number) if n <= max(most, 1))
