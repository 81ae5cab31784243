"""`mindspore.common.dtype`."""

from mpipar import bfloat16, bool_, float16, float32, float64, int8, int16, int32, int64, uint8
from mpipar.compat._foreign import uncovered

__all__ = ["bfloat16", "bool_", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"]
__getattr__ = uncovered("mindspore.dtype")
