"""The cost model: a time is a sum of amounts of work, each at a rate of the machine."""

import itertools
import math
import operator
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import numpy as np

from mpipar._base.errors import ArgumentError

CACHE_BYTES = 1 << 22
"""A kernel that touches no more than this is taken to find it in the caches."""


class Workload(NamedTuple):
    """What one rank does in a step of a plan. Arithmetic in float64 counts twice."""

    kernels: float = 0
    flops: float = 0
    """Of matrix products."""
    bfloat16_flops: float = 0
    convolution_flops: float = 0
    attention_flops: float = 0
    operations: float = 0
    """Of fused loops."""
    cache_bytes: float = 0
    memory_bytes: float = 0
    collectives: float = 0
    """Steps of collectives, one after another."""
    messages: float = 0
    received_bytes: float = 0
    link_bytes: float = 0
    """What enters the rank's host, for all the ranks there."""
    link_hops: float = 0

    def plus(self, other: "Workload", times: float = 1) -> "Workload":
        """This, and `other` so many times."""
        return Workload(*(a + times * b for a, b in zip(self, other)))


class Price(NamedTuple):
    """The seconds that a step takes."""

    core: float
    """On the rank's own core. Inside a host a collective is a copy there, so no computing hides it."""
    link: float = 0.0
    """On the host's link, which carries one transfer at a time."""
    latency: float = 0.0
    """On the way, which holds up nothing else."""


@dataclass(frozen=True)
class CostModel:
    """Hosts, and the rates of one rank while all ranks work."""

    hosts: int = 1
    ranks_per_host: int | None = None
    """Ranks fill the hosts in order. With None they are spread evenly over them."""
    flops_per_second: float = 1e11
    """Of a float32 matrix product."""
    memory_bytes_per_second: float = 1e10
    link_bytes_per_second: float = 1e9
    """Into a host from the others. Its ranks share that."""
    link_latency: float = 1e-5
    message_seconds: float = 2e-6
    """What it takes a rank to post one message."""
    host_bytes_per_second: float = 5e9
    """Into a rank, in a collective."""
    host_latency: float = 1e-5
    """What one step of a collective takes, however small."""
    cache_bytes_per_second: float = 4e10
    operations_per_second: float = 4e10
    """Additions and the like, in a fused loop."""
    kernel_seconds: float = 2e-7
    bfloat16_speed: float = 1.0
    """This and the next two are rates of arithmetic, as multiples of `flops_per_second`."""
    convolution_speed: float = 1.0
    attention_speed: float = 0.7
    memory_bytes: int | None = None
    """Of one rank. None is no limit."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, is_count = getattr(self, field.name), field.type is not float
            if value is None and field.default is None:
                continue
            if is_count and not (isinstance(value, int) and value > 0):
                raise ArgumentError(f"{field.name} must be a whole number of at least 1, not {value!r}")
            if not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ArgumentError(f"a machine's rates and times are positive numbers, but {field.name} is {value!r}")

    def hosts_of(self, ranks: int) -> np.ndarray:
        """The host of each of this many ranks."""
        each = self.ranks_per_host or -(-ranks // self.hosts)
        if ranks > self.hosts * each:
            raise ArgumentError(
                f"{ranks} ranks do not fit {self.hosts} hosts of {each}; give the machine more, as with "
                f"dataclasses.replace(machine, hosts={-(-ranks // each)})"
            )
        return np.arange(ranks) // each

    @cached_property
    def _unit_seconds(self) -> Workload:
        flop = 1 / self.flops_per_second
        return Workload(
            kernels=self.kernel_seconds,
            flops=flop,
            bfloat16_flops=flop / self.bfloat16_speed,
            convolution_flops=flop / self.convolution_speed,
            attention_flops=flop / self.attention_speed,
            operations=1 / self.operations_per_second,
            cache_bytes=1 / self.cache_bytes_per_second,
            memory_bytes=1 / self.memory_bytes_per_second,
            collectives=self.host_latency,
            messages=self.message_seconds,
            received_bytes=1 / self.host_bytes_per_second,
            link_bytes=1 / self.link_bytes_per_second,
            link_hops=self.link_latency,
        )


def checked(machine: object) -> CostModel | None:
    """An argument `machine`."""
    if not isinstance(machine, CostModel | None):
        raise ArgumentError(f"machine must be an mp.Machine, not {machine!r}; read a file with mp.Machine.load")
    return machine


def unit_seconds(model: CostModel) -> Workload:
    """The time of one unit of each amount."""
    return model._unit_seconds


def rates_of(seconds: Workload) -> dict[str, float]:
    """The fields of the model that has these `unit_seconds`."""
    return {
        "kernel_seconds": seconds.kernels,
        "flops_per_second": 1 / seconds.flops,
        "bfloat16_speed": seconds.flops / seconds.bfloat16_flops,
        "convolution_speed": seconds.flops / seconds.convolution_flops,
        "attention_speed": seconds.flops / seconds.attention_flops,
        "operations_per_second": 1 / seconds.operations,
        "cache_bytes_per_second": 1 / seconds.cache_bytes,
        "memory_bytes_per_second": 1 / seconds.memory_bytes,
        "host_latency": seconds.collectives,
        "message_seconds": seconds.messages,
        "host_bytes_per_second": 1 / seconds.received_bytes,
        "link_bytes_per_second": 1 / seconds.link_bytes,
        "link_latency": seconds.link_hops,
    }


def price(work: Workload, model: CostModel) -> Price:
    """The time of some work on a machine."""
    *own, link, latency = map(operator.mul, work, model._unit_seconds)
    return Price(sum(own), link, latency)


NOMINAL = CostModel()
"""Decides all that changes the order of a sum, so that a run gives the same bits whatever was measured."""

LARGEST_DIRECT_GROUP = next(
    n - 1 for n in itertools.count(2) if 2 * (n - 1) * NOMINAL.message_seconds > math.log2(n) * NOMINAL.link_latency
)
"""Up to this size, messages to and from all other members beat the log2 steps of a collective."""


def nominal_seconds(**amounts: float) -> float:
    """The time of some work, one part after another."""
    return sum(price(Workload(**amounts), NOMINAL))
