"""`paddle.regularizer`: penalties, which an optimizer adds to the gradients after it has clipped them."""

from dataclasses import dataclass

import mpipar as mp
from mpipar.compat._foreign import uncovered

__all__ = ["L1Decay", "L2Decay"]
__getattr__ = uncovered("paddle.regularizer")


@dataclass(frozen=True)
class L1Decay:
    """`coeff` times the sum of the magnitudes."""

    coeff: float = 0.0

    def _gradient(self, parameter: mp.Tensor) -> mp.Tensor:
        return self.coeff * mp.sign(parameter)


@dataclass(frozen=True)
class L2Decay:
    """`coeff` times half the sum of the squares."""

    coeff: float = 0.0

    def _gradient(self, parameter: mp.Tensor) -> mp.Tensor:
        return self.coeff * parameter
