"""LAPACK on whole matrices, whose batch dims broadcast and may be cut. The operators give them their gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import LinAlgError
from mpipar._ir.primitive import Block, Op, Primitive
from mpipar._sharding.layout import TensorType, largest_block
from mpipar._sharding.rule import Factors, Result, Rule, broadcast_factors

_DTYPES: dict[str, Callable[[np.dtype], np.dtype]] = {
    "": np.dtype,
    "real": dtypes.real_of,
    "complex": dtypes.complex_of,
}
_SLAB_ELEMENTS = 1 << 15


def _routine(name: str, function: Callable[..., Any], signature: str, work: int, failure: str = "") -> Primitive:
    """Declare a routine of NumPy's.

    Args:
        name: For plans and errors.
        function: From stacks of matrices to a stack, or a tuple of them.
        signature: A letter for each dim after the batch, as in `"mn->mk,real:k"`, where k is the least of m and n. A
            result has the operands' dtype, unless it is marked as real or complex.
        work: Its flops, in multiples of m n k.
        failure: What it means if LAPACK gives up, for a routine in which it can.
    """
    operands, results = (side.split(",") for side in signature.split("->"))

    def rule(*types: TensorType) -> Rule:
        batch = np.broadcast_shapes(*(t.shape[:-2] for t in types))
        sizes = {"k": min(types[0].shape[-2:])}
        sizes.update(pair for letters, t in zip(operands, types) for pair in zip(letters, t.shape[-2:]))
        found = []
        for kind, _, dims in (result.rpartition(":") for result in results):
            shape = *batch, *map(sizes.__getitem__, dims)
            found.append(Result(shape, _DTYPES[kind](types[0].dtype), (*range(len(batch)), *_factors(dims))))
        first, *further = found
        factors = tuple((*broadcast_factors(t.shape[:-2], batch), *_factors(x)) for x, t in zip(operands, types))
        return Rule(first.shape, first.dtype, factors, first.factors, further=tuple(further))

    def evaluate(block: Block, *arrays: np.ndarray) -> list[np.ndarray]:
        if any(not x.size for x in arrays) and all(0 in t.local_shape(block.rank) for t in block.op.types):
            return [np.empty(t.local_shape(block.rank), t.dtype) for t in block.op.types]
        try:
            found = function(*arrays)
        except np.linalg.LinAlgError:
            raise LinAlgError(f"LAPACK's {name} got a matrix that {failure}") from None
        return [np.asarray(x, t.dtype) for x, t in zip(found if results[1:] else [found], block.op.types)]

    def flops(op: Op) -> int:
        return work * op.operands[0].block_size * min(largest_block(op.operands[0].shape, op.operands[0].layout)[-2:])

    return Primitive(name, rule, evaluate, None, flops=flops, may_fail=bool(failure), has_several_results=True)


def _factors(letters: str) -> Factors:
    """Right-hand sides are solved for one by one, so they alone may be cut."""
    return tuple(letter if letter == "r" else None for letter in letters)


def _solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """One matrix for a whole batch is factored once."""
    b = np.broadcast_to(b, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
    if a.size != a.shape[-1] ** 2:
        return np.linalg.solve(a[(None,) * (b.ndim - a.ndim)], b)
    columns = np.moveaxis(b, -2, 0)
    return np.moveaxis(
        np.linalg.solve(a.reshape(a.shape[-2:]), columns.reshape(len(columns), -1)).reshape(columns.shape), 0, -2
    )


def _ordered_eig(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """LAPACK's order turns on the last bit of `a`. So would an order by real parts that are equal but for rounding."""
    values, vectors = np.linalg.eig(a)
    order = np.argsort(values.real + np.finfo(a.dtype).eps ** 0.5 * values.imag, -1, "stable")
    return np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[..., None, :], -1)


def _adjugate(a: np.ndarray) -> np.ndarray:
    """`det(a) * inv(a)`, or its limit where there is no inverse."""
    determinants = np.linalg.det(a)[..., None, None]
    is_regular, size = (determinants != 0) & np.isfinite(a).all((-2, -1), keepdims=True), a.shape[-1]
    result = np.where(is_regular, determinants, np.nan) * np.linalg.inv(
        np.where(is_regular, a, np.eye(size, dtype=a.dtype))
    )
    is_singular = np.isfinite(a).all((-2, -1)) & ~np.isfinite(result).all((-2, -1))
    u, s, vh = np.linalg.svd(a[is_singular])
    others = np.where(np.eye(size, dtype=bool), 1, s[:, None, :]).prod(-1)
    result[is_singular] = np.linalg.det(u @ vh)[:, None, None] * (u * others[:, None, :] @ vh).swapaxes(1, 2).conj()
    return result


def _reduced_svd(a: np.ndarray) -> Any:
    return np.linalg.svd(a, full_matrices=False)


def _qr(a: np.ndarray) -> Any:
    """LAPACK goes over a tall matrix once for each column. So slabs that fit the cache are factored first."""
    height, width = a.shape[-2:]
    rows = max(_SLAB_ELEMENTS // max(width, 1), 8 * width)
    if height < 2 * rows or not a.size:
        return np.linalg.qr(a)
    slabs, found = np.array_split(a, height // rows, -2), np.empty(a.shape, a.dtype)
    parts, triangles = np.array_split(found, len(slabs), -2), []
    for slab, part in zip(slabs, parts):
        part[...], triangle = np.linalg.qr(slab)
        triangles.append(triangle)
    mixing, triangle = _qr(np.concatenate(triangles, -2))
    for part, own in zip(parts, np.split(mixing, len(parts), -2)):
        part[...] = part @ own
    return found, triangle


def _complete_q(a: np.ndarray) -> np.ndarray:
    return np.linalg.qr(a, "complete")[0]


_NO_CONVERGENCE = "keeps LAPACK from converging; look for NaN or infinity in it"

solve = _routine("solve", _solve, "nn,nr->nr", 1, "is singular; use lstsq or pinv, or add to its diagonal")
cholesky = _routine("cholesky", np.linalg.cholesky, "nn->nn", 1, "is not positive definite; add to its diagonal")
det = _routine("det", np.linalg.det, "nn->", 1)
adjugate = _routine("adjugate", _adjugate, "nn->nn", 3, _NO_CONVERGENCE)
slogdet = _routine("slogdet", np.linalg.slogdet, "nn->,real:", 1)
eigh = _routine("eigh", np.linalg.eigh, "nn->real:n,nn", 9, _NO_CONVERGENCE)
eig = _routine("eig", _ordered_eig, "nn->complex:n,complex:nn", 25, _NO_CONVERGENCE)
qr = _routine("qr", _qr, "mn->mk,kn", 4)
complete_q = _routine("complete_q", _complete_q, "mn->mm", 4)
svd = _routine("svd", _reduced_svd, "mn->mk,real:k,kn", 14, _NO_CONVERGENCE)
