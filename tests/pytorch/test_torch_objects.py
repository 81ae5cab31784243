"""PyTorch's objects where mpipar's are expected."""

import numpy as np
import pytest

import mpipar as mp
from mpipar import nn

torch = pytest.importorskip("torch")


CALLS = {
    "parallelize": lambda m, path: mp.parallelize(m, mp.make_mesh(dp=-1)),
    "shard_parameters": lambda m, path: mp.shard_parameters(m, "dp"),
    "save": lambda m, path: mp.save(path, m),
    "save in a dict": lambda m, path: mp.save(path, {"run": {"model": m, "x": mp.ones(1)}}),
    "save a state_dict": lambda m, path: mp.save(path, m.state_dict()),
    "save an optimizer": lambda m, path: mp.save(path, {"optimizer": torch.optim.SGD(m.parameters(), 0.1)}),
    "load": lambda m, path: (mp.save(path, {}), mp.load(path, m)),
    "jit": lambda m, path: mp.jit(m),
    "jit of forward": lambda m, path: mp.jit(m.forward),
    "recompute": lambda m, path: mp.recompute(m),
    "microbatch": lambda m, path: mp.microbatch(m, 2, combine="sum"),
    "lora": lambda m, path: nn.lora(m, "**", 2, 2),
    "a parameter as an operand": lambda m, path: mp.ones(2) @ m.weight,
    "Sequential": lambda m, path: nn.Sequential(nn.ReLU(), m),
    "optimizer": lambda m, path: mp.optim.AdamW(m.parameters()),
    "group": lambda m, path: mp.optim.SGD([{"params": m.weight}]),
    "clipping": lambda m, path: mp.optim.clip_grad_norm(m.parameters(), 1.0),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_error_names_from_torch(name, tmp_path):
    with pytest.raises(mp.DTypeError, match=r"cannot take a PyTorch .*mp\.from_torch"):
        CALLS[name](torch.nn.Linear(2, 2), tmp_path / "run")


def test_a_pytorch_child_that_is_given_a_tensor_names_from_torch():
    net = nn.Module()
    net.head = torch.nn.Linear(2, 2)
    with pytest.raises(mp.DTypeError, match=r"linear cannot take a Tensor.*mp\.from_torch"):
        net.head(mp.ones(2))


def test_pytorchs_own_collate_function_makes_batches():
    dataset = torch.utils.data.TensorDataset(torch.arange(6.0).reshape(3, 2), torch.tensor([4, 5, 6]))
    x, y = next(iter(mp.io.DataLoader(dataset, 2, collate_fn=torch.utils.data.default_collate)))
    assert isinstance(x, mp.Tensor) and x.dtype == np.float32 and (x.tolist(), y.tolist()) == ([[0, 1], [2, 3]], [4, 5])
