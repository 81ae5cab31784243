"""Optimizers, gradient clipping and learning-rate schedules."""

from mpipar.optim._algorithms import SGD, Adam, AdamW, Lamb
from mpipar.optim._clipping import clip_grad_norm
from mpipar.optim._lbfgs import LBFGS
from mpipar.optim._muon import Muon
from mpipar.optim._optimizer import Optimizer
from mpipar.optim._schedules import warmup_cosine

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Lamb", "Muon", "Optimizer", "clip_grad_norm", "warmup_cosine"]
