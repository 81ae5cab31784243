"""Shows a twin its mirror's state for the length of a trace, and finds what the trace changes in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from mpipar._torch.mirror import Mirror, is_layer, is_mirrored
from mpipar._torch.signature import Template, template_of
from mpipar.nn._module import Parameter

_REGISTRIES = "_parameters", "_buffers", "_modules"


class Dressed:
    """A twin that has attributes.

    Args:
        mirror: Whose they are.
        state: The attributes.
        found: What their `At`s stand for in mpipar.
        shown: And in PyTorch.
    """

    def __init__(self, mirror: Mirror, state: dict[str, Template], found: Sequence[Any], shown: Sequence[Any]) -> None:
        self.twin = twin = mirror._code.twin
        twin.training = mirror.training
        for name, template in state.items():
            own = template.filled(found)
            registry = mirror._code.registries.get(name)
            if own is not None and (isinstance(own, Parameter) or is_layer(own) or registry != "_buffers"):
                registry = "_parameters" if isinstance(own, Parameter) else "_modules" if is_layer(own) else None
            (vars(twin)[registry] if registry else vars(twin))[name] = template.filled(shown)
        self.settle()

    def attributes(self) -> dict[str, Any]:
        """The state as it is now."""
        twin = self.twin
        plain = {name: x for name, x in vars(twin).items() if is_mirrored(name)}
        return {**twin._parameters, **twin._buffers, **twin._modules, **plain, "_training": twin.training}

    def settle(self) -> None:
        """Let `changes` start from now."""
        self._before = {name: template_of(x) for name, x in self.attributes().items()}

    def changes(self) -> dict[str, Any]:
        """The attributes that are new or hold something else, and with `DELETED` those that are gone."""
        after = self.attributes()
        gone = dict.fromkeys(self._before.keys() - after.keys(), DELETED)
        return gone | {
            name: x for name, x in after.items() if name not in self._before or differs(self._before[name], x)
        }

    def undress(self) -> None:
        """Take all state away again."""
        for name in self.attributes():
            for holder in vars(self.twin), *(vars(self.twin)[registry] for registry in _REGISTRIES):
                holder.pop(name, None)


DELETED = object()


def differs(before: Template, tree: Any) -> bool:
    """Whether a tree is nested otherwise, or has other leaves, than it had."""
    after = template_of(tree)
    return before.structure != after.structure or any(a is not b for a, b in zip(before.leaves, after.leaves))


@contextmanager
def without_caches(twins: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Keep models of `transformers` from making a key/value cache, which only generation needs."""
    configs: list[Any] = [vars(twin).get("config") for twin in twins]
    caching = [config for config in configs if getattr(config, "use_cache", False) is True]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True
