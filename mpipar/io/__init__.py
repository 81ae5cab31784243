"""Data, text and files. Checkpoints are `mp.save` and `mp.load`."""

from mpipar.io._dataset_writer import write_dataset
from mpipar.io._loader import DataLoader
from mpipar.io._log import StepLog
from mpipar.io._npy import load_npy, save_npy
from mpipar.io._padding import pad_batch
from mpipar.io._signals import StopSignal
from mpipar.io._text import load_text
from mpipar.io._tokenizer import Tokenizer

__all__ = [
    "DataLoader",
    "StepLog",
    "StopSignal",
    "Tokenizer",
    "load_npy",
    "load_text",
    "pad_batch",
    "save_npy",
    "write_dataset",
]
