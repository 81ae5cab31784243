"""What train.py needs besides the library: flags, data, checkpoints and progress. `python -m mpipar.train` runs it."""

from mpipar.train._auto import choose_layout
from mpipar.train._checkpoints import Checkpoints
from mpipar.train._command import main, train
from mpipar.train._data import held_out_scorer, load_tokenizer, windows
from mpipar.train._flags import arguments, count, mesh_sizes, rate_schedule, require
from mpipar.train._pretrained import export, load_pretrained
from mpipar.train._progress import Progress

__all__ = [
    "Checkpoints",
    "Progress",
    "arguments",
    "choose_layout",
    "count",
    "export",
    "held_out_scorer",
    "load_pretrained",
    "load_tokenizer",
    "main",
    "mesh_sizes",
    "rate_schedule",
    "require",
    "train",
    "windows",
]
