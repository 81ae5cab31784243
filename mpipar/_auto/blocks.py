"""The modules of a model that are worth recomputing, and how they are told to."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mpipar._transforms.gradients import recompute
from mpipar.nn._module import Module


def blocks_of(model: Module) -> dict[str, Module]:
    """By path, the outermost modules that are more than one layer, and hold no repeated modules of that sort."""
    found: dict[int, tuple[str, Module]] = {}

    def visit(prefix: str, module: Module) -> None:
        for name, child in module.named_children():
            if any(map(_has_repeats, child.modules())):
                visit(f"{prefix}{name}.", child)
            elif _is_compound(child) and ("forward" not in vars(child) or _is_ours(child)):
                found.setdefault(id(child), (prefix + name, child))

    visit("", model)
    return dict(found.values())


def set_recomputed(blocks: Mapping[str, Module], count: int) -> None:
    """Make the first `count` blocks recompute, and take that back from the others."""
    for at, block in enumerate(blocks.values()):
        if at < count and not _is_ours(block):
            wrapper = recompute(block.forward)
            vars(wrapper)["_is_automatic"] = True
            block.forward = wrapper  # type: ignore[method-assign]
        elif at >= count and _is_ours(block):
            del block.forward


@contextmanager
def recomputing(blocks: Mapping[str, Module], count: int) -> Iterator[None]:
    """`set_recomputed` for the length of a block."""
    before = sum(map(_is_ours, blocks.values()))
    set_recomputed(blocks, count)
    try:
        yield
    finally:
        set_recomputed(blocks, before)


def _is_ours(block: Module) -> bool:
    return "_is_automatic" in getattr(vars(block).get("forward"), "__dict__", ())


def _is_compound(module: Module) -> bool:
    return bool(module.children()) or sum(x.ndim > 1 for x in module.parameters()) > 1


def _has_repeats(module: Module) -> bool:
    return max(Counter(type(x) for x in module.children() if _is_compound(x)).values(), default=0) > 1
