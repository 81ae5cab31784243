"""Cell, and the Cells that hold others."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import mpipar as mp
from mpipar.compat._foreign import FLOATS, refuse
from mpipar.compat.mindspore._graphs import Graph, plan_of
from mpipar.compat.mindspore._layouts import cut_by_rows
from mpipar.compat.mindspore._settings import without_strategies
from mpipar.compat.mindspore._tensor import UNNAMED, Parameter, converted, on_tensors, parameters_in

SomeCell = TypeVar("SomeCell", bound="Cell")

RECOMPUTE_KNOBS = {"mp_comm_recompute", "parallel_optimizer_comm_recompute", "recompute_slice_activation"}


class Cell(mp.nn.Module):
    """A Module that defines `construct`. It starts in eval mode, and is compiled in graph mode."""

    pipeline_stage: int | None = None
    bprop: Callable[..., Any]
    _training = False
    _auto_prefix = True
    _is_recomputed = _is_data_parallel = False
    _precision: Any = None

    def __init__(self, auto_prefix: bool = True) -> None:
        super().__init__()
        self._auto_prefix = auto_prefix

    def __setattr__(self, name: str, value: Any) -> None:
        """Name Parameters after their attributes. The optimizers decide by name which ones decay."""
        super().__setattr__(name, value)
        if isinstance(value, Parameter) and value.name == UNNAMED:
            value.name = name
        elif isinstance(value, tuple | list):
            for member in value:
                if isinstance(member, Parameter) and member.name != UNNAMED:
                    member._listed_as = member.name
        elif isinstance(value, Cell) and self._auto_prefix:
            value.update_parameters_name(f"{name}.")

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls):
            refuse(f"a Cell with a method named forward, which would run instead of {cls.__name__}.construct")

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the cell computes."""
        raise NotImplementedError(f"{type(self).__name__} needs a construct method")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """`construct`, as `bprop`, `recompute`, `set_data_parallel` and `to_float` have set it up."""
        construct = self._with_bprop if hasattr(self, "bprop") else self.construct
        if self._is_recomputed:
            construct = mp.recompute(on_tensors(construct))
        if self._is_data_parallel:
            args = tuple(map(cut_by_rows, args))
        if self._precision is None:
            return construct(*args, **kwargs)
        with parameters_in(self._precision):
            keywords = {name: converted(x, self._precision) for name, x in kwargs.items()}
            return construct(*converted(args, self._precision), **keywords)

    def _with_bprop(self, *args: Any) -> Any:
        """`construct`, with the gradients that `bprop(*args, result, cotangent)` gives."""
        if self.trainable_params():
            refuse(f"a bprop method in a Cell that has parameters, as {type(self).__name__} has")
        construct, bprop = on_tensors(self.construct), on_tensors(self.bprop)

        def forward(*inputs: Any) -> Any:
            result = construct(*inputs)
            return result, (*inputs, result)

        def backward(saved: Any, cotangent: Any) -> Any:
            with without_strategies():
                gradients = bprop(*saved, cotangent)
            return gradients if isinstance(gradients, tuple) else (gradients,)

        function = mp.custom_vjp(construct)
        function.defvjp(forward, backward)
        return function(*args)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `construct`."""
        return self._graph(*args, **kwargs)

    @cached_property
    def _graph(self) -> Graph:
        return Graph(super().__call__, type(self).__name__, self, always=isinstance(self, mp.nn.Composite))

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles plans of its own, for its own parameters."""
        return {name: value for name, value in vars(self).items() if name != "_graph"}

    def set_train(self: SomeCell, mode: bool = True) -> SomeCell:
        """`train`."""
        return self.train(mode)

    def compile(self, *args: Any, **kwargs: Any) -> mp.Plan:
        """The Plan of a call, as `_cell_graph_executor.compile` gives it."""
        return plan_of(self, lambda: args, **kwargs)

    def recompute(self: SomeCell, mode: bool = True, **knobs: bool) -> SomeCell:
        """Keep only the cell's inputs and results, and compute the rest again in the backward pass."""
        for name in knobs.keys() - RECOMPUTE_KNOBS:
            refuse(f"Cell.recompute({name}=)")
        self._is_recomputed = mode
        return self

    def set_data_parallel(self) -> None:
        """In `auto_parallel` mode, cut the cell's inputs by rows, whatever the search would choose."""
        self._is_data_parallel = True

    def to_float(self: SomeCell, dst_type: Any) -> SomeCell:
        """Compute in `dst_type`, here and in all cells inside. Parameters are converted when they are used."""
        if dst_type not in FLOATS:
            raise mp.ArgumentError(f"to_float takes a float dtype, such as mindspore.float16, not {dst_type!r}")
        for _, cell in self.cells_and_names():
            cell._precision = dst_type
        return self

    def add_flags(self: SomeCell, **flags: bool) -> SomeCell:
        """`fp16` and `fp32` are `to_float` for this cell alone. Others steer MindSpore's compiler: nothing changes."""
        for name, dtype in ("fp32", mp.float32), ("fp16", mp.float16):
            if name in flags and (flags[name] or self._precision is dtype):
                self._precision = dtype if flags[name] else None
        return self

    def add_flags_recursive(self: SomeCell, **flags: bool) -> SomeCell:
        """`add_flags`, here and in all cells inside."""
        for _, cell in self.cells_and_names():
            cell.add_flags(**flags)
        return self

    def _unchanged(self: SomeCell, *args: Any, **kwargs: Any) -> SomeCell:
        """Changes nothing."""
        return self

    set_auto_parallel = set_grad = set_comm_fusion = set_broadcast_flag = init_parameters_data = _unchanged

    @property
    def cls_name(self) -> str:
        """The name of its class."""
        return type(self).__name__

    def cells(self) -> list[mp.nn.Module]:
        """The cells directly inside this one."""
        return self.children()

    def name_cells(self) -> dict[str, mp.nn.Module]:
        """The cells directly inside this one, by name."""
        return dict(self.named_children())

    def cells_and_names(self) -> Iterator[tuple[str, "Cell"]]:
        """This cell and each one inside it, with its dotted path."""
        return ((path, cell) for path, cell in self.named_modules() if isinstance(cell, Cell))

    def update_parameters_name(self, prefix: str = "") -> None:
        """Name each Parameter `prefix` and its dotted path. In a tuple, its own name stands for the tuple's."""
        for path, parameter in self.named_parameters():
            if isinstance(parameter, Parameter):
                parts = path.split(".")
                if parts[-1].isdecimal() and parameter._listed_as:
                    parts[-2:] = [parameter._listed_as]
                parameter.name = prefix + ".".join(parts)

    def get_parameters(self) -> Iterator[mp.nn.Parameter]:
        """Each Parameter once."""
        return iter(self.parameters())

    def trainable_params(self) -> list[mp.nn.Parameter]:
        """The Parameters that have gradients."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def infer_param_pipeline_stage(self) -> list[mp.nn.Parameter]:
        """`trainable_params`: all ranks give the optimizer those of all stages, and each updates what it holds."""
        return self.trainable_params()

    def parameters_and_names(self) -> Iterator[tuple[str, mp.nn.Parameter]]:
        """Each Parameter with its dotted path."""
        return self.named_parameters()

    def parameters_dict(self) -> dict[str, mp.nn.Parameter]:
        """The Parameters by dotted path."""
        return dict(self.named_parameters())


class Composite(Cell, mp.nn.Composite):
    """`mp.nn.Composite` as a Cell."""

    def __getstate__(self) -> dict[str, Any]:
        """Without the plans of either base."""
        return {name: value for name, value in mp.nn.Composite.__getstate__(self).items() if name != "_graph"}


class CellList(Cell):
    """A list of Cells. Their paths are `0`, `1`, ..."""

    def __init__(self, cells: Iterable[Callable[..., Any]] = (), auto_prefix: bool = True) -> None:
        super().__init__(auto_prefix)
        for cell in cells:
            self.append(cell)

    def append(self, cell: Callable[..., Any]) -> None:
        """Add a cell at the end."""
        setattr(self, str(len(self)), cell)

    def __iter__(self) -> Iterator[Any]:
        return iter([cell for name, cell in vars(self).items() if name.isdecimal()])

    def __len__(self) -> int:
        return sum(name.isdecimal() for name in vars(self))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class SequentialCell(CellList):
    """Cells, given as a list or one by one, each applied to the result of the last."""

    def __init__(self, *cells: Any) -> None:
        super().__init__(cells[0] if len(cells) == 1 and isinstance(cells[0], list | tuple) else cells)

    def construct(self, x: Any) -> Any:
        """Apply the cells in turn."""
        for cell in self:
            x = cell(x)
        return x
