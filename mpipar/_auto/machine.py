"""`Machine`: the cost model's figures, measured or read from a file."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mpipar._auto.probes import measured_seconds
from mpipar._base.errors import ArgumentError, TraceError
from mpipar._ir.context import now
from mpipar._job.limits import memory_limit
from mpipar._machine.cost import NOMINAL, CostModel, rates_of
from mpipar._runtime.consensus import from_all_ranks
from mpipar.io._atomic import replace_file
from mpipar.io._errors import FormatError
from mpipar.io._together import PathLike, by_rank_zero, common_path

_USABLE_MEMORY = 0.9


@dataclass(frozen=True)
class Machine(CostModel):
    """A cluster to plan for: its hosts, and the rates of one rank while all ranks work. The defaults are nominal."""

    @classmethod
    def measure(cls) -> "Machine":
        """This job's, the same on every rank. All ranks must call it; the first call takes a few seconds.

        On one host the link keeps its nominal figures. Under `dry_run` the result is the machine of that.
        """
        engine = now.engine
        if engine.root is not engine:
            raise TraceError("nothing runs while jit traces; call Machine.measure() outside")
        if engine.machine is NOMINAL and not engine.records:
            hosts = engine.network.hosts_of(np.arange(engine.grid.size)).tolist()
            counts = Counter(hosts)
            mine = int(_USABLE_MEMORY * memory_limit() / counts[hosts[engine.rank]]), rates_of(measured_seconds())
            shares, rates = zip(*from_all_ranks(mine, "Machine.measure"))
            engine.machine = cls(len(counts), max(counts.values()), memory_bytes=min(shares), **rates[0])
        return cls(**asdict(engine.machine))

    def save(self, path: PathLike) -> None:
        """Write the figures as JSON. All ranks must call it."""
        text = json.dumps(asdict(self), indent=2) + "\n"
        replace_file(common_path(path), [(0, text.encode())] if now.engine.rank == 0 else [])

    @classmethod
    def load(cls, path: PathLike) -> "Machine":
        """Read what `save` or `mpipar doctor` wrote. Fields that are left out are nominal. All ranks must call it."""
        content = by_rank_zero(Path(path).read_bytes, f"read {path}")
        try:
            return cls(**json.loads(content))
        except (ValueError, TypeError, ArgumentError) as error:
            raise FormatError(f"{path} does not describe a machine: {error}; write one with `mpipar doctor`") from None
