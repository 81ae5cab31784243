"""Bessel functions of the first kind: a quadrature of their integral near 0, and Hankel's series far from it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import mpipar as mp
from mpipar.compat.mindspore._primitive import primitives, without_attributes

_FAR = 25
_ANGLES = (np.arange(32) + 0.5) * math.pi / 32
_TERMS = np.arange(14)


def _series(order: int, x: mp.Tensor) -> mp.Tensor:
    """Hankel's terms, along the last dim."""
    ratios = (4 * order**2 - (2 * _TERMS[1:] - 1) ** 2) / (8 * _TERMS[1:])
    return x ** (-0.5 - _TERMS) * np.cumprod([1 / math.sqrt(2 * math.pi), *ratios])


def _scaled_i(order: int, near: mp.Tensor, far: mp.Tensor) -> tuple[mp.Tensor, mp.Tensor]:
    integrand = mp.exp(near * np.cos(_ANGLES) - abs(near)) * np.cos(order * _ANGLES)
    return integrand, _series(order, far) * (-1.0) ** _TERMS


def _j(order: int, near: mp.Tensor, far: mp.Tensor) -> tuple[mp.Tensor, mp.Tensor]:
    phases = (_TERMS - order - 0.5) * math.pi / 2
    return mp.cos(near * np.sin(_ANGLES) - order * _ANGLES), 2 * _series(order, far) * mp.cos(far + phases)


def _evaluated(forms: Callable[..., Any], order: int, x: Any, is_unscaled: bool = False) -> mp.Tensor:
    wide = mp.astype(x, mp.float64)
    is_near = abs(wide) < _FAR
    integrand, terms = forms(
        order, mp.where(is_near, wide, 0)[..., None], mp.where(is_near, _FAR, abs(wide))[..., None]
    )
    result = mp.where(is_near, integrand.mean(-1), terms.sum(-1) * (mp.sign(wide) if order else 1))
    return (result * mp.exp(abs(wide)) if is_unscaled else result).astype(x.dtype)


for _order in 0, 1:
    primitives(
        {
            f"BesselI{_order}": without_attributes(partial(_evaluated, _scaled_i, _order, is_unscaled=True)),
            f"BesselI{_order}e": without_attributes(partial(_evaluated, _scaled_i, _order)),
            f"BesselJ{_order}": without_attributes(partial(_evaluated, _j, _order)),
        }
    )
