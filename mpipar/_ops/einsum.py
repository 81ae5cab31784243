"""Einstein summation, and the products that are special cases of it."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, ShapeError
from mpipar._ops.assembly import positions
from mpipar._ops.autocast import lowered
from mpipar._ops.operator import operator
from mpipar._ops.pointwise import multiply
from mpipar._ops.shapes import ravel, reshaped
from mpipar._ops.widening import widening
from mpipar._primitives import contraction
from mpipar._primitives.contraction import Labels
from mpipar._primitives.indexing import gather
from mpipar._tensor.operands import Operand, as_axes, as_tensors, for_arithmetic, is_scalar
from mpipar._tensor.tensor import Tensor, read, wrap

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each dim: a letter's code, or for the dims of an ellipsis ..., -2, -1."""

    tensor: Tensor
    labels: Labels


@operator
def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """NumPy's einsum, as a chain of matrix products in a cheap order. A cut of a summed label leaves a pending sum."""
    if not isinstance(subscripts, str):
        raise ArgumentError(f"einsum starts with subscripts such as 'ij,jk->ik', not a {type(subscripts).__name__}")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        raise ArgumentError(f"the subscripts {subscripts!r} are for {len(texts)} operands, not {len(operands)}")
    values, dtype = for_arithmetic(*(lowered(*operands) if operands[1:] else operands))
    tensors = map(wrap, values)
    terms = [_Term(x, _operand_labels(text, x)) for text, x in zip(texts, tensors)]
    uses = Counter(label for term in terms for label in term.labels)
    broadcast = tuple(sorted(label for label in uses if label < 0))
    if not arrow:
        lone = sorted(label for label in uses if label > 0 and uses[label] == 1)
        return _contracted(terms, (*broadcast, *lone)).astype(dtype)
    before, ellipsis, after = _parsed(output)
    out = before + broadcast + after
    if len(set(out)) < len(out) or not set(out) <= set(uses) or (broadcast and not ellipsis):
        raise ArgumentError(
            f"the result in {subscripts!r} may name each of the operands' labels once, and needs '...' if they have it"
        )
    return _contracted(terms, out).astype(dtype)


def _parsed(text: str) -> tuple[Labels, bool, Labels]:
    """The labels before an ellipsis, whether there is one, and the labels after it."""
    match = _TERM.fullmatch(text)
    if match is None:
        raise ArgumentError(f"{text!r} is not an einsum term: use letters, and '...' at most once")
    return tuple(map(ord, match[1])), bool(match[2]), tuple(map(ord, match[3]))


def _operand_labels(text: str, x: Tensor) -> Labels:
    before, ellipsis, after = _parsed(text)
    spare = x.ndim - len(before + after)
    if spare < 0 or (spare and not ellipsis):
        raise ShapeError(f"the einsum term {text!r} needs one letter for each dim of shape {x.shape}, or '...'")
    return (*before, *range(-spare, 0), *after)


def _contracted(terms: list[_Term], out: Labels) -> Tensor:
    """The product of terms of one dtype, summed over the labels that `out` lacks."""
    sizes = _sizes(terms)
    terms = [_without_broadcast(_diagonal(term), sizes) for term in terms]
    if len(terms) == 2 and set(terms[0].labels) ^ set(terms[1].labels) <= set(out):
        return _product(terms[0], terms[1], out).tensor
    return _in_steps(*(term.tensor for term in terms), labels=[term.labels for term in terms], out=out)


@widening(None, floating=False, name="einsum")
def _in_steps(*tensors: Tensor, labels: list[Labels], out: Labels) -> Tensor:
    """A contraction that is more than one product: sums, then products of pairs, the smallest result first."""
    terms = list(map(_Term, tensors, labels))
    sizes = _sizes(terms)

    def needed(*done: int) -> set[int]:
        return set(out).union(*(term.labels for index, term in enumerate(terms) if index not in done))

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        left, right = (set(terms[index].labels) for index in pair)
        return left.isdisjoint(right), math.prod(sizes[label] for label in (left | right) & needed(*pair))

    terms = [_summed(term, needed(index)) for index, term in enumerate(terms)]
    while len(terms) > 1:
        i, j = min(itertools.combinations(range(len(terms)), 2), key=cost)
        kept = needed(i, j)
        wanted = tuple(label for label in dict.fromkeys(out + terms[i].labels + terms[j].labels) if label in kept)
        terms[i] = _product(terms[i], terms[j], wanted)
        del terms[j]
    return _arranged(terms[0], out)


def _sizes(terms: Sequence[_Term]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for x, labels in terms:
        own = dict(zip(labels, x.shape))
        for label, size in zip(labels, x.shape):
            known = sizes.get(label, 1)
            if size != own[label] or (size != known and 1 not in (size, known)):
                name = repr(chr(label)) if label > 0 else "a dim of '...'"
                raise ShapeError(f"{name} has different sizes in the einsum of {[t.tensor.shape for t in terms]}")
            sizes[label] = size if known == 1 else known
    return sizes


def _without(term: _Term, dims: Collection[int]) -> _Term:
    """Drop dims of size 1."""
    kept = [dim for dim in range(len(term.labels)) if dim not in dims]
    return _Term(
        reshaped(term.tensor, tuple(term.tensor.shape[dim] for dim in kept)), tuple(term.labels[dim] for dim in kept)
    )


def _without_broadcast(term: _Term, sizes: dict[int, int]) -> _Term:
    return _without(term, [dim for dim, label in enumerate(term.labels) if term.tensor.shape[dim] != sizes[label]])


def _diagonal(term: _Term) -> _Term:
    """Each label once."""
    x, labels = term
    for dim, label in enumerate(labels):
        if (first := labels.index(label)) < dim:
            picked = gather(read(x), read(positions(x, first).astype(dtypes.int64)), axis=dim)
            return _diagonal(_without(_Term(wrap(picked), labels), [dim]))
    return term


def _summed(term: _Term, needed: set[int]) -> _Term:
    x, labels = term
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return _without(_Term(x.sum(dims, x.dtype, keepdims=True), labels), dims) if dims else term


def _arranged(term: _Term, labels: Labels) -> Tensor:
    """The tensor with its dims in the order of `labels`, and of size 1 for those that it lacks."""
    x, sizes = term.tensor, dict(zip(term.labels, term.tensor.shape))
    order = [term.labels.index(label) for label in labels if label in sizes]
    return reshaped(x if order == sorted(order) else x.transpose(order), tuple(sizes.get(label, 1) for label in labels))


def _product(a: _Term, b: _Term, wanted: Labels) -> _Term:
    """The product of two terms, with those of the `wanted` labels that they have."""
    out = tuple(label for label in wanted if label in a.labels + b.labels)
    if set(a.labels + b.labels) == set(out):
        return _Term(_arranged(a, out) * _arranged(b, out), out)
    return _Term(wrap(contraction.dot(read(a.tensor), read(b.tensor), left=a.labels, right=b.labels, out=out)), out)


@operator
def tensordot(x: Operand, y: Operand, axes: Any = 2) -> Tensor:
    """Products summed over the last `axes` dims of `x` and the first of `y`, or over a pair of lists of dims."""
    values, dtype = for_arithmetic(*lowered(x, y))
    x, y = map(wrap, values)
    if isinstance(axes, Integral) and int(axes) >= 0:
        axes = range(-int(axes), 0), range(int(axes))
    if not isinstance(axes, Sequence) or len(axes) != 2:
        raise ArgumentError(f"tensordot's axes are a number of dims or a pair of lists of dims, not {axes!r}")
    mine, theirs = as_axes(axes[0], x.ndim), as_axes(axes[1], y.ndim)
    if [x.shape[dim] for dim in mine] != [y.shape[dim] for dim in theirs]:
        raise ShapeError(f"dims {mine} of {x.shape} and dims {theirs} of {y.shape} need equal sizes to be summed over")
    left = tuple(range(x.ndim))
    right = tuple(mine[theirs.index(dim)] if dim in theirs else x.ndim + dim for dim in range(y.ndim))
    out = tuple(label for label in left + right if label not in mine)
    return _product(_Term(x, left), _Term(y, right), out).tensor.astype(dtype)


@operator
def dot(x: Operand, y: Operand) -> Tensor:
    """Products summed over the last dim of `x` and the last but one of `y`, or its only one. Scalars multiply."""
    if is_scalar(x) or is_scalar(y):
        return multiply(x, y)
    x, y = as_tensors(x, y)
    return tensordot(x, y, (-1, max(y.ndim - 2, 0))) if x.ndim and y.ndim else x * y


@operator
def outer(x: Operand, y: Operand) -> Tensor:
    """The matrix of the products of each element of `x` with each of `y`."""
    x, y = as_tensors(x, y)
    return tensordot(ravel(x), ravel(y), 0)
