"""The Tensor: a user's handle on a value, with its gradient."""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpipar._base import dtypes
from mpipar._base.errors import ArgumentError, DTypeError, GradientError, ShapeError, TraceError
from mpipar._base.location import user_line
from mpipar._ir.context import now, setting
from mpipar._ir.graph import LazyValue, Role, Value, initializer_of
from mpipar._partition.calls import move
from mpipar._partition.tape import detached, trained_role
from mpipar._partition.waste import warn_of_conversion
from mpipar._runtime.state import host_block
from mpipar._sharding.grid import WORLD_AXIS, Grid
from mpipar._sharding.layout import replicated
from mpipar._sharding.placements import Placement, spell
from mpipar._tensor.foreign import dlpack_capsule
from mpipar._tensor.mesh import ProcessMesh, mesh_of
from mpipar._tensor.registry import METHODS, OPERATORS

DEVICE = "cpu"
API_VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"
"""Of the array API standard."""


def _method(name: str) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", *args: Any, **kwargs: Any) -> "Tensor":
        return OPERATORS[name](self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`mp.{name}` of this tensor."
    return method


def _binary(name: str) -> tuple[Callable[["Tensor", Any], "Tensor"], Callable[["Tensor", Any], "Tensor"]]:
    return (
        lambda self, other: OPERATORS[name]._function(self, other),
        lambda self, other: OPERATORS[name]._function(other, self),
    )


def _in_place(name: str) -> Callable[["Tensor", Any], "Tensor"]:
    """`p -= x` writes to a parameter under `no_grad`, and to state in its optimizer's update. Elsewhere it rebinds."""

    def method(self: "Tensor", other: Any) -> "Tensor":
        owner = self._value.owner
        is_state = now.optimizer_state is not None and any(x is self for x in now.optimizer_state.values())
        if now.taping or not (self._is_parameter or is_state or (owner is not None and owner() is self)):
            return NotImplemented
        result = OPERATORS[name](self, other)
        return METHODS["assign"](self, result) if result._value.shape == self._value.shape else NotImplemented

    return method


class Tensor:
    """A global array of which each rank stores only its block. Make one with `mp.tensor` or `mp.shard_tensor`."""

    _value: Value
    _grad: Value | None = None
    _shard_over: str | None = None
    """The mesh axis over which its optimizer splits the update, and so the gradient."""
    _automatic_layout: Any = None
    """The layout that `autoshard` gave it, which is no pin."""
    _grad_of: "Tensor | None" = None
    _is_parameter = False

    def __init__(self, value: Any, dtype: Any = None, requires_grad: bool = False) -> None:
        self._value = detached(read(METHODS["tensor"](value, dtype)))
        self.requires_grad = requires_grad

    @property
    def shape(self) -> tuple[int, ...]:
        """The global shape."""
        return self._value.type.shape

    @property
    def dtype(self) -> np.dtype:
        """The element type."""
        return self._value.type.dtype

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return self._value.type.ndim

    @property
    def size(self) -> int:
        """The number of elements on all ranks together."""
        return self._value.type.size

    @property
    def mesh(self) -> ProcessMesh:
        """The ranks that hold it."""
        return mesh_of(spell(self._value.type.layout)[0])

    @property
    def placements(self) -> list[Placement]:
        """How it lies along each axis of `mesh`."""
        return spell(self._value.type.layout)[1]

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's block, which is empty outside the mesh."""
        return self._value.type.local_shape(now.engine.rank)

    @property
    def local_slices(self) -> tuple[slice, ...]:
        """Where this rank's block lies in the global tensor."""
        box = self._value.type.box(now.engine.rank)
        return (slice(0, 0),) * self.ndim if box is None else box.slices

    @property
    def local(self) -> np.ndarray:
        """This rank's block, read-only. Of a pending sum, this rank's addend."""
        value = read(self)
        if value.data is None and now.engine.invents_data:
            return now.engine.invent_block(self)
        view = _data(value, ".local").view()
        view.setflags(write=False)
        return view

    def numpy(self, dst: int | None = None) -> Any:
        """The global value as a new array: on every rank, or on rank `dst` with None on the others."""
        value, engine = read(self), now.engine
        if value.data is None and engine.invents_data:
            return engine.invent_whole(self, dst)
        held = _data(value, ".numpy()")
        if dst is not None and dst not in engine.grid.members:
            raise ArgumentError(f"dst must be a rank from 0 to {engine.grid.size - 1}, not {dst!r}")
        if value.type.layout.is_whole and value.type.layout.grid.size == engine.grid.size:
            return held.copy() if dst in (None, engine.rank) else None
        grid = engine.grid if dst is None else Grid((dst,), (1,), (WORLD_AXIS,))
        with setting(taping=False):
            gathered = move(value, replicated(grid, value.type.ndim), "numpy() or item()")
        if dst not in (None, engine.rank):
            return None
        whole = _data(gathered, ".numpy()")
        return whole.copy() if whole is held or gathered.data is value.settled else whole

    def item(self) -> Any:
        """The only element, as a Python number, on every rank."""
        value = self._value
        if value.type.size != 1:
            raise ShapeError(f"only a tensor of one element is a number, not {value.type}; reduce it, or use .numpy()")
        layout, engine = value.type.layout, now.engine
        if value.data is not None and not engine.records and layout.is_whole and layout.grid.size == engine.grid.size:
            return host_block(value).item()
        return Tensor.numpy(self).item()

    def tolist(self) -> Any:
        """The global value as nested lists."""
        return Tensor.numpy(self).tolist()

    @property
    def requires_grad(self) -> bool:
        """Whether `backward` gives it a gradient or passes one through it."""
        return self._value.tracked

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        old = self._value
        if wanted == old.tracked:
            return
        if old.tracked and old.owner is None:
            raise GradientError("only a leaf's requires_grad can be changed; use .detach() on a computed tensor")
        if wanted and old.dtype not in dtypes.INEXACT:
            raise DTypeError(f"only floats have gradients, not {old.dtype}; convert with .astype(mp.float32)")
        self._value = as_leaf(self, bool(wanted), trained_role(old) if wanted else old.role)
        self._value.owner = weakref.ref(self) if wanted else None

    @property
    def grad(self) -> "Tensor | None":
        """The sum of the gradients of all `backward` calls since it was last set to None."""
        now.engine.touch(self, "_grad")
        if self._grad is None:
            return None
        gradient = wrap(self._grad.snapshot())
        gradient._grad_of = self
        return gradient

    @grad.setter
    def grad(self, gradient: Any) -> None:
        METHODS["set_grad"](self, gradient)

    def backward(self, cotangent: Any = None) -> None:
        """Add this tensor's gradients to the `.grad` of the leaves. Unless it is a scalar, it needs a `cotangent`."""
        METHODS["backward"](self, cotangent)

    def detach(self) -> "Tensor":
        """The same values, through which no gradient flows."""
        return wrap(detached(read(self)))

    def __copy__(self) -> "Tensor":
        """A leaf of its own with the same values, layout and gradient. Arrays are shared until one is written."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _value=as_leaf(self), _grad=self._grad and self._grad.snapshot(), _grad_of=None)
        twin.requires_grad = self.requires_grad
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise DTypeError("a tensor is spread over ranks and cannot be pickled; use mp.save, or pickle its .numpy()")

    def __repr__(self) -> str:
        value = self._value.snapshot()
        layout = value.type.layout
        place = "" if layout.grid.names == (WORLD_AXIS,) else f" on {layout.grid}"
        tracked = ", requires_grad=True" if value.tracked else ""
        if value.data is None or not layout.is_whole or value.type.local_shape(now.engine.rank) != value.shape:
            return f"Tensor({value.type}{place}{tracked})"
        values = np.array2string(
            host_block(value).astype(dtypes.computing(value.dtype)), separator=", ", prefix="Tensor("
        )
        return f"Tensor({values}, {value.type}{place}{tracked})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        warn_of_conversion(self._value)
        return np.asarray(Tensor.numpy(self), dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise ArgumentError(f"mpipar follows the array API standard up to {API_VERSIONS[-1]}, not {api_version!r}")
        return sys.modules["mpipar"]

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device, "copy": copy}
        return dlpack_capsule(Tensor.numpy(self), **{key: x for key, x in options.items() if x is not None})

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> Any:
        raise DTypeError(
            f"PyTorch's {getattr(function, '__name__', function)} cannot take a Tensor of mpipar's; convert the module "
            "that calls it with mp.from_torch, or the tensor with mp.to_torch"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return METHODS["numpy_call"](ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return METHODS["numpy_call"](function, args, kwargs)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"only an integer scalar can stand for a Python int, not {self._value.type}")
        return self.item()

    def __pos__(self) -> "Tensor":
        return wrap(read(self))

    def __divmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return other // self, other % self

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else OPERATORS["equal"](self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else OPERATORS["not_equal"](self, other)

    def __contains__(self, item: Any) -> bool:
        return bool(OPERATORS["any"](self == item))

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("a scalar tensor has no length and cannot be iterated")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise DTypeError("tensors are not changed in place; use y = x.at[index].set(value), or mp.assign(x, y)")

    @property
    def at(self) -> Any:
        """`x.at[key].set(v)` and `x.at[key].add(v)` are copies of `x` in which `x[key]` has changed.

        Where the key repeats a place, the last value is set, and all are added. `.max(v)` and `.min(v)` count all too.
        """
        return METHODS["at"](self)

    @property
    def mT(self) -> "Tensor":
        """The tensor with its last two dims exchanged."""
        return OPERATORS["swapaxes"](self, -1, -2)

    @property
    def T(self) -> "Tensor":
        """The tensor with its dims reversed."""
        return OPERATORS["transpose"](self)

    def reshape(self, *shape: Any) -> "Tensor":
        """`mp.reshape`, with the shape as a tuple or as separate sizes."""
        return OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "Tensor":
        """`mp.transpose`, with the axes as a tuple or one by one."""
        return OPERATORS["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def real(self) -> "Tensor":
        """The real part."""
        return OPERATORS["real"](self)

    @property
    def imag(self) -> "Tensor":
        """The imaginary part."""
        return OPERATORS["imag"](self)

    @property
    def device(self) -> str:
        """`"cpu"`, for the array API standard. `mesh` and `placements` say where the tensor lies."""
        return DEVICE

    def to_device(self, device: Any, /, *, stream: Any = None) -> "Tensor":
        """The same tensor, since there is one device."""
        return OPERATORS["astype"](self, self.dtype, device=device)

    __hash__ = object.__hash__
    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("remainder")
    __pow__, __rpow__ = _binary("power")
    __matmul__, __rmatmul__ = _binary("matmul")
    __and__, __rand__ = _binary("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__ = _binary("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift")
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "subtract", "multiply", "divide"))
    __ifloordiv__, __imod__, __ipow__, __imatmul__ = map(_in_place, ("floor_divide", "remainder", "power", "matmul"))
    __lt__, __gt__ = _binary("less")
    __le__, __ge__ = _binary("less_equal")
    __neg__ = _method("negative")
    __abs__ = _method("absolute")
    __invert__ = _method("invert")
    __getitem__ = _method("getitem")
    astype = _method("astype")
    swapaxes = _method("swapaxes")
    squeeze = _method("squeeze")
    take = _method("take")
    clip = _method("clip")
    sum = _method("sum")
    mean = _method("mean")
    var = _method("var")
    max = _method("max")
    min = _method("min")
    argmax = _method("argmax")
    argmin = _method("argmin")
    std = _method("std")
    prod = _method("prod")
    cumsum = _method("cumsum")
    any = _method("any")
    all = _method("all")
    argsort = _method("argsort")
    ravel = _method("ravel")
    flatten = _method("flatten")
    repeat = _method("repeat")
    round = _method("round")
    dot = _method("dot")
    abs = _method("absolute")
    exp = _method("exp")
    log = _method("log")
    sqrt = _method("sqrt")
    tanh = _method("tanh")
    conj = conjugate = _method("conj")
    copy = _method("copy")
    cumprod = _method("cumprod")
    diagonal = _method("diagonal")
    trace = _method("trace")
    nonzero = _method("nonzero")
    searchsorted = _method("searchsorted")


def wrap(value: Value, cls: type = Tensor) -> Tensor:
    """A Tensor for a value."""
    tensor: Tensor = object.__new__(cls)
    tensor._value = value
    return tensor


def read(tensor: Tensor) -> Value:
    """A tensor's value, for use as an operand. This is how a trace learns which state a function reaches."""
    value, engine = tensor._value, now.engine
    if value.trace is engine or (value.data is not None and not engine.records):
        return value
    return engine.adopt(tensor)


def peek(tensor: Tensor) -> Value:
    """A tensor's value for the sake of its layout alone. A lazy one is not computed."""
    return tensor._value if now.transcript is None else read(tensor)


def as_leaf(tensor: Tensor, tracked: bool = False, role: Role | None = None) -> Value:
    """A new leaf that equals a tensor's value, by default with its role. If that is still lazy, so is this."""
    old = tensor._value
    if (initializer := initializer_of(old)) is None:
        return detached(read(tensor), tracked, role)
    value = LazyValue(old.type, initializer)
    value.tracked, value.role = tracked, old.role if role is None else role
    return value


def _data(value: Value, use: str) -> np.ndarray:
    if value.data is None:
        raise TraceError(
            f"{value.type} has no data under jit or dry_run, in vmap, or in the body of a loop or a branch, "
            f"but {user_line()} needs it, for {use}, .item(), or "
            "control flow such as `if`; use mp.where, or return the tensor and look at it outside"
        )
    return host_block(value)
