"""Seeded random programs, compared with NumPy and with finite differences.

    mpirun -n 6 python tests/helpers/random_programs.py --first 0 --count 5000

A program is a list of instructions. Each has an mpipar function and a NumPy one, and reads earlier values.
"""

import argparse
import contextlib
import math
from typing import NamedTuple

import numpy as np
from oracles import place
from random_operators import MAKERS, Unsuitable, random_shape

import mpipar as mp

TOLERANCES = {"float64": 1e-9, "float32": 3e-4, "float16": 3e-2, "bfloat16": 2e-1}


class Instruction(NamedTuple):
    name: str
    ours: object
    numpys: object
    operands: list


class Builder:
    """Grows a program while running its NumPy side, so that each instruction suits the shapes before it."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(self.choice([mp.float64] * 6 + [mp.float32] * 2 + [mp.float16, mp.bfloat16]))
        self.is_exact = self.dtype == mp.float64  # only then may a result jump where an operand is rounded
        self.meshes = [self._mesh() for _ in range(self.choice([1, 1, 2, 3]))]
        self.values, self.instructions, self.inputs = [], [], {}
        self.new(random_shape(self.rng))
        for _ in range(self.rng.integers(1, 9)):
            self._grow()

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def _mesh(self):
        ranks = np.arange(mp.world_size())
        if self.rng.random() < 0.3:
            ranks = self.rng.permutation(ranks)[: self.rng.integers(1, len(ranks) + 1)]
        shape = self.factors(len(ranks), self.rng.integers(1, 4))
        return mp.ProcessMesh(ranks.reshape(shape), list("xyz"[: len(shape)]))

    def factors(self, number, count):
        """`count` random factors of `number`."""
        found = []
        for _ in range(count - 1):
            found.append(self.choice([n for n in range(1, number + 1) if number % n == 0]))
            number //= found[-1]
        return tuple(int(n) for n in self.rng.permutation([*found, number]))[:count]

    def layout(self, ndim, partial):
        mesh = self.choice(self.meshes)
        options = [mp.Replicate(), *map(mp.Shard, range(ndim)), *map(mp.Shard, range(ndim)), *[mp.Partial()] * partial]
        return mesh, [self.choice(options) for _ in mesh.shape]

    def new(self, shape, below=None):
        """A new input: floats, or integers from 0 to `below`."""
        if below is None:
            array = self.rng.uniform(-1.5, 1.5, shape).astype(self.dtype)
        else:
            array = self.rng.integers(0, below, shape).astype(self.choice([np.int64, np.int32, np.uint8]))
        self.inputs[len(self.values)] = array, *self.layout(len(shape), below is None and self.dtype.itemsize > 2)
        self.values.append(array.astype(np.float64 if below is None else np.int64))
        self.instructions.append(None)
        return len(self.values) - 1

    def recent(self, fits=lambda value: True):
        found = [n for n, value in enumerate(self.values) if value.dtype.kind == "f" and fits(value)]
        if not found:
            raise Unsuitable
        return found[-1] if self.rng.random() < 0.6 else self.choice(found)

    def _grow(self):
        maker = self.choice(MAKERS)
        with contextlib.suppress(Unsuitable), np.errstate(all="ignore"):
            ours, numpys, operands = maker(self)
            result = np.asarray(numpys(*(self.values[n] for n in operands)), np.float64)
            if result.size < 3000 and result.ndim < 6 and (abs(result) < 200).all():
                self.values.append(result)
                self.instructions.append(Instruction(maker.__name__, ours, numpys, operands))

    def evaluate(self, side, inputs):
        """The last value and one more, from the inputs by position."""
        values = []
        for number, instruction in enumerate(self.instructions):
            function = instruction and getattr(instruction, side)
            values.append(function(*(values[n] for n in instruction.operands)) if instruction else inputs[number])
        floats = [value for value, known in zip(values, self.values) if known.dtype.kind == "f"]
        return floats[-1], floats[len(floats) // 2]

    def __str__(self):
        lines = [
            f"%{n} = {i.name}{i.operands} {v.shape}" if i else f"%{n} = {v.shape} {self.inputs[n][1:]}"
            for n, (i, v) in enumerate(zip(self.instructions, self.values))
        ]
        return "\n".join([str(self.dtype), *lines])


def check_program(seed, compiled):
    """Run one program eagerly and, if `compiled`, under jit."""
    program = Builder(seed)
    exact = {n: program.values[n] for n in program.inputs}
    expected = program.evaluate("numpys", exact)
    cotangents = [program.rng.uniform(-1, 1, np.shape(x)).astype(program.dtype) for x in expected]
    tolerance = TOLERANCES[program.dtype.name] * max(
        np.abs(v).max(initial=1) for v in program.values if v.dtype.kind == "f"
    )

    def run(inputs):
        results, pullback = mp.vjp(lambda inputs: program.evaluate("ours", inputs), inputs)
        gradients = pullback(cotangents)[0]
        for number, gradient in gradients.items():
            if gradient is not None:
                mp.assign(inputs[number], inputs[number] - gradient)  # under jit, over memory that the rest reads
        return results, gradients

    for function in [run, mp.jit(run)] if compiled else [run]:
        try:
            inputs = {n: place(*given) for n, given in program.inputs.items()}
            results, gradients = function(inputs)
            for result, wanted in zip(results, expected):
                assert (result.shape, result.dtype) == (np.shape(wanted), program.dtype)
                whole = result.numpy()
                np.testing.assert_allclose(whole.astype(np.float64), wanted, rtol=0, atol=tolerance)
                if mp.Partial() not in result.placements and result.mesh.coordinate is not None:
                    assert result.local.tobytes() == whole[result.local_slices].tobytes(), "replicas differ"
            for number, gradient in gradients.items():
                if gradient is not None:
                    gradient = gradient.numpy().astype(np.float64)
                    _check_gradient(program, exact, number, cotangents, gradient, tolerance)
                    updated = inputs[number].numpy().astype(np.float64)
                    np.testing.assert_allclose(updated, exact[number] - gradient, rtol=tolerance, atol=tolerance)
        except Exception as error:
            raise AssertionError(f"program {seed} on {mp.world_size()} ranks, {function}:\n{program}") from error
    return program


def _check_gradient(program, exact, number, cotangents, gradient, tolerance):
    """Along a random direction. Where the slopes to the left and right differ there is no gradient to compare."""
    direction, step = program.rng.uniform(-1, 1, gradient.shape), 1e-6

    def total(distance):
        results = program.evaluate("numpys", exact | {number: exact[number] + distance * direction})
        return sum(np.sum(result * g.astype(np.float64)) for result, g in zip(results, cotangents))

    left, middle, right = total(-step), total(0), total(step)
    slope, scale = (
        (right - left) / (2 * step),
        1 + np.linalg.norm(gradient) + math.sqrt(max(x.size for x in program.values)),
    )
    if abs(right - 2 * middle + left) / step < 1e-3 * scale:
        found = np.sum(gradient * direction)
        assert abs(found - slope) <= scale * max(tolerance, 1e-5), f"gradient of %{number}: {found}, not {slope}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--compile-every", type=int, default=1, help="also run every Nth program under jit")
    options = parser.parse_args()
    for seed in range(options.first, options.first + options.count):
        check_program(seed, seed % options.compile_every == 0)
    mp.print(f"{options.count} programs agree on {mp.world_size()} ranks")
