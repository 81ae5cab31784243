"""Layers that look rows up in a table."""

from typing import Any

import mpipar as mp
from mpipar.compat._foreign import require
from mpipar.compat.mindspore import ops
from mpipar.compat.mindspore._cell import Cell
from mpipar.compat.mindspore._layers import ClipByNorm, new_parameter
from mpipar.compat.mindspore._settings import stage_size


class Embedding(Cell):
    """A table of shape [vocab_size, embedding_size]."""

    def __init__(self, vocab_size: int, embedding_size: int, *, embedding_table: Any = "normal") -> None:
        super().__init__()
        self.embedding_table = new_parameter("embedding_table", embedding_table, (vocab_size, embedding_size))
        self.gather = ops.Gather()

    def construct(self, ids: Any) -> Any:
        """The rows at `ids`."""
        return self.gather(self.embedding_table, ids, 0)


class EmbeddingLookup(Cell):
    """A table whose lookup is cut as `slice_mode` says. `target` only chooses between two operators."""

    BATCH_SLICE, FIELD_SLICE = "batch_slice", "field_slice"
    TABLE_ROW_SLICE, TABLE_COLUMN_SLICE = "table_row_slice", "table_column_slice"

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        param_init: Any = "normal",
        target: str = "CPU",
        slice_mode: str = BATCH_SLICE,
        manual_shapes: Any = None,
        max_norm: float | None = None,
        sparse: bool = True,
    ) -> None:
        super().__init__()
        n = stage_size()
        strategies = {
            self.BATCH_SLICE: ((1, 1), (n, 1)),
            self.FIELD_SLICE: ((n, 1), (1, 1)),
            self.TABLE_ROW_SLICE: ((n, 1), (1, 1)),
            self.TABLE_COLUMN_SLICE: ((1, n), (1, 1)),
        }
        require("slice_mode", slice_mode, *strategies)
        require("target", target, "CPU", "DEVICE")
        self.embedding_table = new_parameter("embedding_table", param_init, (vocab_size, embedding_size))
        self.embeddinglookup = ops.EmbeddingLookup().shard(strategies[slice_mode])
        self.gatherv2 = (ops.SparseGatherV2() if sparse else ops.Gather()).shard(strategies[slice_mode])
        self.target, self.max_norm, self.clip_by_norm = target, max_norm, ClipByNorm(-1)

    def construct(self, indices: Any) -> Any:
        """The rows at `indices`, each no longer than `max_norm`."""
        rows = (self.embeddinglookup if self.target == "CPU" else self.gatherv2)(self.embedding_table, indices, 0)
        return rows if self.max_norm is None else self.clip_by_norm(rows, self.max_norm)


class MultiFieldEmbeddingLookup(EmbeddingLookup):
    """Weighted rows, merged into one for each field of each sample. A field without weights gets zeros."""

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        field_size: int,
        param_init: Any = "normal",
        target: str = "CPU",
        slice_mode: str = EmbeddingLookup.BATCH_SLICE,
        feature_num_list: Any = None,
        max_norm: float | None = None,
        sparse: bool = True,
        operator: str = "SUM",
    ) -> None:
        super().__init__(vocab_size, embedding_size, param_init, target, slice_mode, feature_num_list, max_norm, sparse)
        require("operator", operator, "SUM", "MEAN", "MAX")
        self.field_size, self.operator = field_size, operator

    def construct(self, *inputs: Any) -> Any:
        """From indices, weights and fields of shape [batch, features] to [batch, field_size, embedding_size]."""
        indices, weights, fields = inputs
        rows = super().construct(indices)
        in_field = mp.where(fields[:, None] == mp.arange(self.field_size)[:, None], weights[:, None], 0)
        total = mp.sum(abs(in_field), -1, keepdims=True)
        if self.operator == "MAX":
            weighted = mp.where(in_field[..., None] != 0, in_field[..., None] * rows[:, None], -float("inf"))
            return mp.where(total > 0, mp.max(weighted, 2), 0)
        return in_field @ rows / (mp.where(total > 0, total, 1) if self.operator == "MEAN" else 1)
