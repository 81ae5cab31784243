"""The graphs behind a jitted function."""

import mpipar as mp


def trace(function, *args):
    return mp.jit(function)._trace(args, {})


def compiled(function, *args):
    return trace(function, *args).compilation
