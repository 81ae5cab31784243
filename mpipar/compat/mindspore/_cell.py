"""Cell, and the Cells that hold others."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import mpipar as mp
from mpipar.compat._foreign import refuse, retyped
from mpipar.compat.mindspore._graphs import Graph
from mpipar.compat.mindspore._tensor import UNNAMED, Parameter, Tensor

SomeCell = TypeVar("SomeCell", bound="Cell")


class Cell(mp.nn.Module):
    """A Module that defines `construct`. It starts in eval mode, and is compiled in graph mode."""

    _training = False
    _auto_prefix = True

    def __init__(self, auto_prefix: bool = True) -> None:
        super().__init__()
        self._auto_prefix = auto_prefix

    def __setattr__(self, name: str, value: Any) -> None:
        """Name Parameters after their attributes. The optimizers decide by name which ones decay."""
        super().__setattr__(name, value)
        if isinstance(value, Parameter) and value.name == UNNAMED:
            value.name = name
        elif isinstance(value, Cell) and self._auto_prefix:
            for path, parameter in value.named_parameters():
                if isinstance(parameter, Parameter):
                    parameter.name = f"{name}.{path}"

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls):
            refuse(f"a Cell with a method named forward, which would run instead of {cls.__name__}.construct")

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the cell computes."""
        raise NotImplementedError(f"{type(self).__name__} needs a construct method")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """`construct`."""
        return self.construct(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `construct`."""
        return self._graph(*args, **kwargs)

    @cached_property
    def _graph(self) -> Graph:
        return Graph(super().__call__, type(self).__name__, always=isinstance(self, mp.nn.Composite))

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles plans of its own, for its own parameters."""
        return {name: value for name, value in vars(self).items() if name != "_graph"}

    def set_train(self: SomeCell, mode: bool = True) -> SomeCell:
        """`train`."""
        return self.train(mode)

    def set_auto_parallel(self: SomeCell) -> SomeCell:
        """Changes nothing: the context decides."""
        return self

    def set_grad(self: SomeCell, requires_grad: bool = True) -> SomeCell:
        """Changes nothing: every call can be differentiated."""
        return self

    def get_parameters(self) -> Iterator[mp.nn.Parameter]:
        """Each Parameter once."""
        return iter(self.parameters())

    def trainable_params(self) -> list[mp.nn.Parameter]:
        """The Parameters that have gradients."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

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

    def __init__(self, cells: Iterable[Callable[..., Any]] = ()) -> None:
        super().__init__()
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


class MicroBatchInterleaved(Cell):
    """`network` on interleaved pieces of its inputs, with the results summed."""

    def __init__(self, network: Cell, interleave_num: int = 2) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.interleave_num = network, interleave_num

    def construct(self, *inputs: Any) -> Any:
        """The sum of the pieces' results."""
        return mp.microbatch(self._on_piece, self.interleave_num, combine="sum")(*inputs)

    def _on_piece(self, *inputs: Any) -> Any:
        return self.network(*retyped(Tensor, inputs))
