"""A MkDocs hook that lists every public name on a reference page, which mkdocstrings then fills from docstrings."""

import importlib
import inspect
import pkgutil
import re

from mkdocs.structure.files import File

import mpipar

PAGES = {
    "errors": ("Errors", r"\._?errors$"),
    "nn": ("Modules", r"\.(nn|_torch)\b"),
    "optim": ("Optimizers", r"\.optim\b"),
    "io": ("Checkpoints and data", r"\.io\b"),
    "models": ("Models", r"\.models\b"),
    "operators": ("Operators", r"\.(_ops(?!\.sampling)|linalg|local_map)\b"),
    "compiling": ("Gradients and compiling", r"\.(gradients|jit|microbatch|control|custom_vjp|vmap|jacobians)$"),
    "world": ("Ranks and meshes", r"\.(world|mesh|placements|_auto\.\w+)$"),
    "tools": ("Plans, profiles and tests", r"\.(_report|nans|visualize|profiler|tracing|collective|testing|debug)\b"),
    "tensors": ("Tensors", r""),
}
"""By file, the title and a pattern. A name goes to the first page whose pattern its module matches."""


def public_names():
    """`(path, object)` for the functions and classes of mpipar and its public modules."""
    names = [found.name for found in pkgutil.iter_modules(mpipar.__path__) if not found.name.startswith("_")]
    modules = [importlib.import_module(f"mpipar.{name}") for name in names if name not in ("compat", "train")]
    for module in mpipar, *modules:
        for name in sorted(
            [*getattr(module, "__all__", vars(module)), *["copy", "select"] * (module is mpipar)], key=str.lower
        ):
            if not name.startswith("_") and callable(member := getattr(module, name)):
                yield f"{module.__name__}.{name}", member


def page_of(member):
    """The file that lists `member`."""
    return next(page for page, (_, pattern) in PAGES.items() if re.search(pattern, member.__module__))


def is_declared_at_run_time(member):
    """Whether it is an operator made by a call, whose docstring mkdocstrings cannot see in the source."""
    return isinstance(member, mpipar.Operator) and inspect.unwrap(member).__code__.co_name != member.__name__


def markdown(title, members):
    """A page."""
    lines = [f"# {title}", ""]
    options = "    options:\n      inherited_members: [generate]\n" if title == "Models" else ""
    lines += [f"::: {path}\n{options}" for path, member in members if not is_declared_at_run_time(member)]
    if short := [(path, member) for path, member in members if is_declared_at_run_time(member)]:
        lines += ["## Element-wise operators", "", "| Operator | Result |", "|---|---|"]
        for path, member in short:
            parameters = ", ".join(inspect.signature(member).parameters)
            lines.append(f"| `{path}({parameters})` | {' '.join(member.__doc__.split())} |")
    return "\n".join(lines)


def on_files(files, config):
    """Add the pages to the site."""
    members = list(public_names())
    for page, (title, _) in PAGES.items():
        text = markdown(title, [(path, member) for path, member in members if page_of(member) == page])
        files.append(File.generated(config, f"reference/{page}.md", content=text))
    return files
