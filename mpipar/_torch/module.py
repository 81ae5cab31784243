"""The Modules that `from_torch` gives."""

import copy
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from mpipar._base.errors import ArgumentError
from mpipar._base.pytorch import refuse_pytorch
from mpipar._tensor.tensor import Tensor
from mpipar._torch.calls import translated
from mpipar._torch.kinds import their_dtype
from mpipar._torch.mirror import Mirror, attributes, is_layer, is_mirrored
from mpipar._torch.tracing import call_twin
from mpipar._transforms.wrappers import unwrapped
from mpipar.io._hub import write_into
from mpipar.io._safetensors import Entry, write_file
from mpipar.io._together import PathLike
from mpipar.nn._layers import Sequential
from mpipar.nn._lora import adapters_of
from mpipar.nn._module import Module, Parameter


class Imported(Mirror):
    """A PyTorch module whose tensors and operators are mpipar's. The other methods of its class are translated too."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the PyTorch module computes."""
        return translated(call_twin, (self, *args), kwargs, self._code.traces)

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors under PyTorch's keys: a tied one under each, and no buffer that is not persistent."""
        state, code = attributes(self), self._code
        found = {name: x for name, x in state.items() if isinstance(x, Parameter) or name in code.saved}
        for name, x in state.items():
            if isinstance(child := unwrapped(x), Module):
                found |= {f"{name}.{key}": inner for key, inner in child.state_dict().items()}
        return {key: x for key, x in found.items() if isinstance(x, Tensor)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not is_mirrored(name):
            raise AttributeError(name)
        cls = type(self._code.twin)
        if not hasattr(cls, name):
            raise AttributeError(f"the imported {cls.__name__} has no attribute {name!r}")
        if hasattr(torch.nn.Module, name):
            raise AttributeError(f"mp.nn.Module has no {name!r}; call that on the PyTorch module, before from_torch")
        declared = inspect.getattr_static(cls, name)
        if isinstance(declared, property):
            return translated(declared.__get__, (self,), {}, self._code.traces)
        if isinstance(declared, staticmethod | classmethod | types.FunctionType):
            return lambda *args, **kwargs: translated(_call_method, (self, name, *args), kwargs, self._code.traces)
        return declared

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_pytorch(value, f"the attribute {name!r} of an imported module")
        if is_mirrored(name) and isinstance(inspect.getattr_static(type(self._code.twin), name, None), property):
            raise ArgumentError(f"{name} is a property of {type(self).__name__}; set it before from_torch")
        super().__setattr__(name, value)


def _call_method(twin: torch.nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(twin, name)(*args, **kwargs)


class _Container(Imported):
    """What a ModuleList, a ParameterDict and their kin have in common."""

    def _entries(self) -> dict[str, Any]:
        holds_tensors = isinstance(self._code.twin, torch.nn.ParameterList | torch.nn.ParameterDict)
        return {
            name: x for name, x in attributes(self).items() if (isinstance(x, Tensor) if holds_tensors else is_layer(x))
        }

    def __len__(self) -> int:
        return len(self._entries())


class _List(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def __getitem__(self, index: int | slice) -> Any:
        picked = [*self][index]
        is_chain = isinstance(index, slice) and isinstance(self._code.twin, torch.nn.Sequential)
        return Sequential(*picked) if is_chain else picked

    def __setitem__(self, index: int, value: Any) -> None:
        setattr(self, [*self._entries()][index], value)


class _Dict(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def keys(self) -> Any:
        """The names."""
        return self._entries().keys()

    def values(self) -> Any:
        """The entries."""
        return self._entries().values()

    def items(self) -> Any:
        """Pairs of a name and an entry."""
        return self._entries().items()


class _Pretrained(Imported):
    """A model of `transformers`."""

    def save_pretrained(self, folder: PathLike) -> None:
        """Write a folder that `transformers` opens with `from_pretrained`. Each rank writes a part of the weights."""
        if any(map(adapters_of, self.modules())):
            raise ArgumentError("transformers has no place for adapters; call nn.merge_lora first, or use mp.save")
        first = {id(x): Entry(x, key, x.shape) for key, x in reversed(self.state_dict().items())}
        config = copy.deepcopy(self.config)
        config.architectures, config.dtype = [type(self).__name__], their_dtype(self.parameters()[0].dtype)
        if (settings := attributes(self).get("generation_config")) is not None:
            write_into(folder, "generation_config.json", settings.to_json_string())
        path = write_into(folder, "config.json", config.to_json_string()) / "model.safetensors"
        write_file(path, [*reversed(first.values())], {"format": "pt"})

    def generate(self, *_: Any, **__: Any) -> Any:
        """Not available: the loop of `transformers` branches on the values of tensors."""
        raise ArgumentError(
            "an imported model cannot generate; call save_pretrained, and open the folder with mp.models.Llama, "
            "mp.models.GPT or transformers"
        )


@functools.cache
def class_for(cls: type) -> type[Imported]:
    """The class of the mirrors of `cls`, which has its name."""
    base: type = Imported
    if issubclass(cls, torch.nn.Sequential | torch.nn.ModuleList | torch.nn.ParameterList):
        base = _List
    elif issubclass(cls, torch.nn.ModuleDict | torch.nn.ParameterDict):
        base = _Dict
    elif any(parent.__name__ == "PreTrainedModel" for parent in cls.__mro__):
        base = _Pretrained
    return type(cls.__name__, (base,), {"__module__": __name__, "_input_dim": _input_dim(cls)})


def _input_dim(cls: type) -> int | None:
    """The dim of a linear layer's weight that meets its input. Subclasses may use their weight in other ways."""
    if cls is torch.nn.Linear:
        return 1
    return 0 if (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D") else None
