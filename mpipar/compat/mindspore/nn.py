"""`mindspore.nn`."""

from mpipar.compat._foreign import uncovered
from mpipar.compat.mindspore._activations import (
    ELU,
    GELU,
    HSigmoid,
    HSwish,
    Identity,
    LeakyReLU,
    LogSoftmax,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    Softmax,
    Tanh,
    get_activation,
)
from mpipar.compat.mindspore._callbacks import Accuracy, Loss, Metric
from mpipar.compat.mindspore._cell import Cell, CellList, Composite, SequentialCell
from mpipar.compat.mindspore._embeddings import Embedding, EmbeddingLookup, MultiFieldEmbeddingLookup
from mpipar.compat.mindspore._layers import (
    AvgPool2d,
    BatchNorm,
    ClipByNorm,
    Conv2d,
    Dense,
    Dropout,
    Flatten,
    LayerNorm,
    MaxPool2d,
)
from mpipar.compat.mindspore._losses import CrossEntropyLoss, L1Loss, LossBase, MSELoss, SoftmaxCrossEntropyWithLogits
from mpipar.compat.mindspore._optimizers import (
    FTRL,
    LARS,
    SGD,
    AdaFactor,
    Adagrad,
    Adam,
    AdamWeightDecay,
    Lamb,
    LazyAdam,
    Momentum,
    Optimizer,
)
from mpipar.compat.mindspore._training import (
    DynamicLossScaleUpdateCell,
    FixedLossScaleUpdateCell,
    GradAccumulationCell,
    MicroBatchInterleaved,
    PipelineCell,
    TrainOneStepCell,
    TrainOneStepWithLossScaleCell,
    WithEvalCell,
    WithLossCell,
    _VirtualDatasetCell,
)

__all__ = [
    "Accuracy", "AdaFactor", "Adagrad", "Adam", "AdamWeightDecay", "AvgPool2d", "BatchNorm1d", "BatchNorm2d",
    "BatchNorm3d", "Cell", "CellList", "ClipByNorm", "Composite", "Conv2d", "CrossEntropyLoss", "Dense", "Dropout",
    "DynamicLossScaleUpdateCell", "ELU", "Embedding", "EmbeddingLookup", "FTRL", "FixedLossScaleUpdateCell", "Flatten",
    "GELU", "GradAccumulationCell", "HSigmoid", "HSwish", "Identity", "L1Loss", "LARS", "Lamb", "LayerNorm", "LazyAdam",
    "LeakyReLU", "LearningRateSchedule", "LogSoftmax", "Loss", "LossBase", "MSELoss", "MaxPool2d", "Metric",
    "MicroBatchInterleaved", "Momentum", "MultiFieldEmbeddingLookup", "Optimizer", "PReLU", "PipelineCell", "ReLU",
    "ReLU6", "SGD", "SequentialCell", "Sigmoid", "Softmax", "SoftmaxCrossEntropyWithLogits", "Tanh", "TrainOneStepCell",
    "TrainOneStepWithLossScaleCell", "VirtualDatasetCellTriple", "WithEvalCell", "WithLossCell", "_Loss",
    "_VirtualDatasetCell", "get_activation",
]  # fmt: skip
__getattr__ = uncovered("mindspore.nn")

BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
LearningRateSchedule, VirtualDatasetCellTriple, _Loss = Cell, _VirtualDatasetCell, LossBase
