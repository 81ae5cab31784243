"""Layer, and the layers that only hold others."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import retyped
from mpipar.compat.paddle._tensor import Tensor
from mpipar.compat.paddle.nn._parameters import create_parameter, unique_name


class Layer(mp.nn.Module):
    """`mp.nn.Module` with Paddle's names."""

    _full_name = ""
    _parameter_dtype: Any = None

    def __init__(self, name_scope: str | None = None, dtype: Any = None) -> None:
        if name_scope is not None:
            self._full_name = unique_name(name_scope)
        if dtype is not None:
            self._parameter_dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`."""
        return retyped(Tensor, super().__call__(*args, **kwargs))

    def full_name(self) -> str:
        """Such as `layer_norm_0`. The names of its parameters start with it."""
        if not self._full_name:
            self._full_name = unique_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower())
        return self._full_name

    def create_parameter(
        self, shape: Any, attr: Any = None, dtype: Any = None, is_bias: bool = False, default_initializer: Any = None
    ) -> Any:
        """`paddle.create_parameter`, named after this layer."""
        name = unique_name(self.full_name() + (".b" if is_bias else ".w"))
        dtype = self._parameter_dtype if dtype is None else dtype
        return create_parameter(shape, dtype, name, attr, is_bias, default_initializer)

    def add_sublayer(self, name: str, sublayer: Any) -> Any:
        """Set an attribute, and return its value."""
        setattr(self, str(name), sublayer)
        return sublayer

    def add_parameter(self, name: str, parameter: Any) -> Any:
        """Set an attribute, and return its value."""
        return self.add_sublayer(name, parameter)

    def register_buffer(self, name: str, tensor: Any, persistable: bool = True) -> None:
        """Set an attribute. Every buffer is in `state_dict`."""
        setattr(self, name, tensor)

    def named_sublayers(self, prefix: str = "", include_self: bool = False) -> Iterator[tuple[str, Any]]:
        """Each layer inside this one, with its dotted path."""
        inside = ((path, layer) for path, layer in self.named_modules() if path or include_self)
        return ((".".join(filter(None, (prefix, path))), layer) for path, layer in inside)

    def sublayers(self, include_self: bool = False) -> list[Any]:
        """Each layer inside this one."""
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def apply(self, fn: Callable[[Any], Any]) -> "Layer":
        """Call `fn` on each layer inside this one, innermost first, and then on this one."""
        for child in self.children():
            Layer.apply(child, fn)  # type: ignore[arg-type]  # it may be a native Module
        fn(self)
        return self

    def register_forward_post_hook(self, hook: Callable[..., Any]) -> Any:
        """`register_forward_hook`."""
        return self.register_forward_hook(hook)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """`load_state_dict`."""
        self.load_state_dict(state_dict)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """Fill the parameters' gradients with zeros, or with `set_to_zero=False` drop them."""
        for parameter in self.parameters():
            Tensor.clear_gradient(parameter, set_to_zero)  # type: ignore[arg-type]  # it may be a native Parameter


class _Container(Layer):
    """Its numbered attributes and its layers are its items, in the order in which they were set."""

    def __init__(self, items: Iterable[Any] | None = None) -> None:
        self.extend(() if items is None else items)

    def _names(self) -> list[str]:
        return [name for name, item in vars(self).items() if name[0] != "_" and (name.isdecimal() or callable(item))]

    def append(self, item: Any) -> Any:
        """Add an item at the end, with its position for a name."""
        setattr(self, str(len(self)), item)
        return self

    def extend(self, items: Iterable[Any]) -> Any:
        """Append each item."""
        for item in items:
            self.append(item)
        return self

    def __len__(self) -> int:
        return len(self._names())

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return (Sequential() if isinstance(self, Sequential) else LayerList()).extend(list(self)[index])
        return getattr(self, index if isinstance(index, str) else self._names()[index])

    def __setitem__(self, index: int | str, item: Any) -> None:
        setattr(self, index if isinstance(index, str) else self._names()[index], item)


class LayerList(_Container):
    """A list of layers."""

    def __init__(self, sublayers: Iterable[Any] | None = None) -> None:
        super().__init__(sublayers)


class ParameterList(_Container):
    """A list of parameters."""

    def __init__(self, parameters: Iterable[Any] | None = None) -> None:
        super().__init__(parameters)


class Sequential(_Container, mp.nn.Sequential):
    """Layers, or pairs of a name and a layer. Each is applied to the result of the last."""

    def __init__(self, *layers: Any) -> None:
        for index, layer in enumerate(layers):
            self.add_sublayer(*(layer if isinstance(layer, tuple | list) else (index, layer)))
