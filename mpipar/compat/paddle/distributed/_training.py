"""Parallel training: ZeRO, sharded batches, recomputation, a compiled step, and checkpoints."""

import os
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import mpipar as mp
from mpipar.compat._foreign import refuse, require, retyped
from mpipar.compat.paddle._mesh import ProcessMesh, axis_name
from mpipar.compat.paddle._tensor import Tensor, is_placed
from mpipar.compat.paddle.distributed._placing import module_of
from mpipar.compat.paddle.io import DataLoader, each_tensor
from mpipar.compat.paddle.optimizer._optimizers import Optimizer


class ShardingStage1:
    """Splits the optimizer's state, its update and the gradients over an axis of the parameters' meshes.

    It takes `(sharding_mesh_dim, mesh)`, or only a mesh. The axis is then the first that cuts no parameter.
    """

    def __init__(self, sharding_mesh_dim: Any = None, mesh: mp.ProcessMesh | None = None) -> None:
        if isinstance(sharding_mesh_dim, mp.ProcessMesh):
            sharding_mesh_dim, mesh = None, sharding_mesh_dim
        self._axis, self._mesh = sharding_mesh_dim, mesh

    def _prepare(self, parameters: Sequence[Any]) -> str:
        """Place the parameters that are not placed yet, and return the axis."""
        mesh = self._mesh or next((p.mesh for p in parameters if is_placed(p)), None)
        if mesh is None:
            raise mp.ShardingError("no parameter lies on a mesh; pass one, as in ShardingStage1('dp', mesh)")
        mp.parallelize(module_of(p for p in parameters if not is_placed(p)), mesh)
        if self._axis is not None:
            return axis_name(mesh, self._axis)
        layouts = [dict(zip(p.mesh.dim_names, p.placements)) for p in parameters]
        for name in mesh.dim_names:
            if all(layout.get(name) == mp.Replicate() for layout in layouts):
                return name
        raise mp.ShardingError(
            f"no axis of {mesh} replicates every parameter; name one, as in ShardingStage1('dp', mesh)"
        )


class ShardingStage2(ShardingStage1):
    """The same as `ShardingStage1`, which splits the gradients already."""


class ShardingStage3(ShardingStage1):
    """Splits the parameters too."""

    def _prepare(self, parameters: Sequence[Any]) -> str:
        axis = super()._prepare(parameters)
        mp.shard_parameters(module_of(parameters), axis)
        return axis


def shard_optimizer(optimizer: Optimizer, shard_fn: Any = None) -> Optimizer:
    """The optimizer. Its state always lies as the parameters do, unless `shard_fn` is a stage of ZeRO."""
    if isinstance(shard_fn, ShardingStage1):
        optimizer._shard(shard_fn._prepare(optimizer._parameter_list))
    elif shard_fn is not None:
        refuse("a function as shard_optimizer's shard_fn, only ShardingStage1, ShardingStage2 or ShardingStage3")
    return optimizer


def shard_scaler(scaler: Any) -> Any:
    """The scaler, which looks at the gradients of all ranks already."""
    return scaler


class ShardDataloader:
    """The global batches of a DataLoader, laid out on meshes.

    Args:
        dataloader: Its `batch_size` is that of all ranks together.
        meshes: One mesh, or one for each field of a batch, such as the first stage's and the last's.
        input_keys: Of batches that are dicts, the keys to keep, in the order of `meshes`.
        shard_dims: The mesh axis that cuts the rows, or None: one for all meshes, or one for each.
        is_dataset_splitted: Only False.
    """

    def __init__(
        self,
        dataloader: DataLoader,
        meshes: Any,
        input_keys: Sequence[str] | None = None,
        shard_dims: Any = None,
        is_dataset_splitted: bool = False,
    ) -> None:
        require("is_dataset_splitted", is_dataset_splitted, False)
        meshes = meshes if isinstance(meshes, list | tuple) else [meshes]
        axes = shard_dims if isinstance(shard_dims, list | tuple) else [shard_dims] * len(meshes)
        if not all(isinstance(mesh, mp.ProcessMesh) for mesh in meshes):
            refuse("a list of meshes for one field of a batch")
        if not meshes or len(axes) != len(meshes):
            raise mp.ArgumentError(f"{len(meshes)} meshes need as many shard_dims, not {shard_dims}")
        self._loader, self._keys = dataloader, input_keys
        self._layouts = [
            (m, {} if axis is None else {axis_name(m, axis): mp.Shard(0)}) for m, axis in zip(meshes, axes)
        ]

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader._batches(*self._layouts[0]):
            if isinstance(batch, dict):
                keys = self._keys or list(batch)
                yield dict(zip(keys, self._moved([batch[key] for key in keys])))
            else:
                yield self._moved(batch)

    def __call__(self) -> Iterator[Any]:
        """The batches of one epoch."""
        return iter(self)

    def _moved(self, fields: Any) -> Any:
        """The fields, which were read on the first mesh, each on its own."""
        if len(self._layouts) == 1:
            return fields
        if not isinstance(fields, list) or len(fields) != len(self._layouts):
            raise mp.ArgumentError(f"with {len(self._layouts)} meshes, a batch needs as many fields; or pass one mesh")
        return [_resharded(field, *layout) for field, layout in zip(fields, self._layouts)]


def _resharded(field: Any, mesh: ProcessMesh, placements: Any) -> Any:
    return each_tensor(lambda x: retyped(Tensor, mp.reshard(x, mesh, placements)), field)


def recompute(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = True, preserve_rng_state: bool = True, **kwargs: Any
) -> Any:
    """`function(*args, **kwargs)`, whose activations the backward pass computes again."""
    require("preserve_rng_state", preserve_rng_state, True)
    return retyped(Tensor, mp.recompute(function)(*args, **kwargs))


class DistModel:
    """A layer, its loss and its optimizer as one step that `mp.jit` compiles. It returns NumPy arrays.

    Call it with the inputs and then the label or, after `predict()`, with the inputs alone. Each may be a list.
    """

    def __init__(
        self, layer: Any, loader: Any = None, loss: Any = None, optimizer: Any = None, strategy: Any = None
    ) -> None:
        require("strategy", strategy, None)
        self._layer, self._loss, self._optimizer, self._step = layer, loss, optimizer, mp.jit(self._run)
        self._enter("predict" if loss is None else "eval" if optimizer is None else "train")

    def _enter(self, mode: str) -> None:
        if (mode != "predict" and self._loss is None) or (mode == "train" and self._optimizer is None):
            raise mp.ArgumentError("eval() needs a loss, and train() an optimizer too; pass them to to_static")
        self._mode = mode
        self._layer.train(mode == "train")

    def train(self) -> None:
        """From now on a call gives the loss and updates the parameters."""
        self._enter("train")

    def eval(self) -> None:
        """From now on a call gives the loss."""
        self._enter("eval")

    def predict(self) -> None:
        """From now on a call gives a list of the layer's outputs."""
        self._enter("predict")

    def __call__(self, *args: Any) -> Any:
        """Run the step of the present mode."""
        return each_tensor(mp.Tensor.numpy, self._step(self._mode, *args))

    def _run(self, mode: str, *args: Any) -> Any:
        fields = [_listed(each_tensor(lambda x: retyped(Tensor, x), field)) for field in args]
        labels = [] if mode == "predict" else fields.pop()
        outputs = _listed(self._layer(*(x for field in fields for x in field)))
        if mode == "predict":
            return [x.detach() for x in outputs]
        loss = retyped(Tensor, self._loss(*outputs, *labels))
        if mode == "train":
            self._optimizer.clear_grad(False)
            loss.backward()
            self._optimizer.step()
            self._optimizer.clear_grad(False)
        return loss.detach()


def _listed(x: Any) -> list[Any]:
    return list(x) if isinstance(x, list | tuple) else [x]


def save_state_dict(state_dict: MutableMapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write a dict of tensors, which may be nested, to a folder. It loads on any mesh and rank count."""
    os.makedirs(path, exist_ok=True)
    mp.save(os.path.join(path, _FILE), state_dict)


def load_state_dict(state_dict: MutableMapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Fill a dict in place from a folder of `save_state_dict`. Its tensors keep their layouts."""
    _merge(state_dict, mp.load(os.path.join(path, _FILE), state_dict, random=False))


def _merge(state: MutableMapping[str, Any], values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(state.get(key), dict):
            _merge(state[key], value)
        else:
            state[key] = value


_FILE = "state.safetensors"
