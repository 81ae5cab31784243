"""Makes sure that a test of a kernel runs that kernel. A call without one would quietly run on NumPy."""

from contextlib import contextmanager

import pytest

from mpipar._backends.c import launch
from mpipar._backends.c.backend import CBackend
from mpipar._backends.numpy.interpret import interpret
from mpipar._runtime import hooks


@contextmanager
def only_c(pattern=None):
    """Fail if a plan computes a step with NumPy: any step, or one of `pattern`. Gives a list of those that ran."""
    steps = []

    def matters(call):
        return call.kind == "run" and (pattern is None or call.step.pattern is pattern)

    def refuse(call, *rest):
        if matters(call):
            pytest.fail(f"{call.step.name} ran on NumPy")
        interpret(call, *rest)

    def observe(call, *_):
        if matters(call):
            steps.append(call.step)

    with pytest.MonkeyPatch.context() as patch, hooks.hooked(hooks.call_observers, observe):
        patch.setattr("mpipar._backends.numpy.backend.interpret", refuse)
        yield steps


def primitives_of(steps):
    return [node.op.primitive for step in steps for node in step.nodes]


@contextmanager
def on_threads(count):
    """Plans that are loaded meanwhile share out even small kernels among this many threads."""
    load = CBackend.load
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CBackend, "load", lambda self, program, threads: load(self, program, count))
        patch.setattr(launch, "_ELEMENTS_PER_THREAD", 16)
        yield
