"""`from_torch` and `to_torch`, which import PyTorch when they are first called."""

from typing import Any

from mpipar._tensor.foreign import as_torch
from mpipar._tensor.tensor import Tensor
from mpipar._transforms.trees import tree_map
from mpipar._transforms.wrappers import unwrapped
from mpipar.io._hub import optional_package
from mpipar.nn._module import Module


def from_torch(module: Any) -> Any:
    """An `nn.Module` that computes what a `torch.nn.Module` does, with mpipar's operators.

    It has copies of the module's parameters and buffers under the same paths, with the same shapes, ties and
    `requires_grad`, and is called with the same arguments. PyTorch only traces it, once for each signature and mode.

    Args:
        module: It is left as it is. Where its values differ between ranks, rank 0's are taken. If it is on the meta
            device, lay the result out and then fill it with `mp.load`.
    """
    optional_package("torch", "torch")
    from mpipar._torch.copying import imported

    return imported(module)


def to_torch(tree: Any) -> Any:
    """`tree` with the whole value of each Tensor as a PyTorch tensor, on every rank. A Module gives its state dict."""
    optional_package("torch", "torch")

    def converted(leaf: Any) -> Any:
        if isinstance(module := unwrapped(leaf), Module):
            return tree_map(converted, module.state_dict())
        if isinstance(leaf, Tensor) and id(leaf) not in made:
            made[id(leaf)] = as_torch(Tensor.numpy(leaf))
        return made.get(id(leaf), leaf)

    made: dict[int, Any] = {}
    return tree_map(converted, tree)
