"""An imported module with the rest of mpipar: stages, micro-batches, hooks, native children, autocast and loading."""

import numpy as np
import pytest
from imported import Calling, both_ways, chain, check_module, cut_everywhere, torch, values
from oracles import close, kinds, square_mesh

import mpipar as mp

nn = torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.mpi
@both_ways
def test_stages_by_path_train_as_one_module_does(run):
    def staged(model, _):
        mesh = mp.make_mesh(pp=-1)
        for at, layer in enumerate(model):
            mp.parallelize(layer, mesh.select(pp=at % mp.world_size()))

    with mp.record_collectives() as log:
        model = check_module(chain().double(), torch.randn(5, 4).double(), prepare=staged, run=run, steps=2)
    assert model[4].weight.mesh.size() == 1 and (mp.world_size() == 1 or log)


@pytest.mark.mpi
@both_ways
def test_what_a_stage_writes_to_its_argument_comes_back_with_its_gradient(run):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.randn(4))

        def forward(self, x):
            x += self.shift
            return x.sin()

    def step(first, second, x):
        hidden = first(x)
        (second(hidden).sum() + (hidden**2).sum()).backward()

    theirs, x, mesh = [nn.Linear(4, 4).double(), Shifted().double()], torch.randn(5, 4).double(), mp.make_mesh(pp=-1)
    ours = [mp.parallelize(mp.from_torch(m), mesh.select(pp=at % mp.world_size())) for at, m in enumerate(theirs)]
    run(step)(*ours, mp.tensor(x.numpy()))
    step(*theirs, x)
    close(ours[0].weight.grad, theirs[0].weight.grad.numpy())
    close(ours[1].shift.grad, theirs[1].shift.grad.numpy())


@pytest.mark.mpi
def test_micro_batches_zero_and_recomputation():
    module, x, mesh = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)), torch.randn(9, 4), mp.make_mesh(dp=-1)
    model = mp.parallelize(mp.from_torch(module), mesh)
    mp.shard_parameters(model, "dp")
    model[0] = mp.recompute(model[0])
    ours, theirs = mp.optim.AdamW(model.parameters(), 0.1, shard_over="dp"), torch.optim.AdamW(module.parameters(), 0.1)

    def step(loss_of, optimizer, x):
        optimizer.zero_grad()
        (loss := loss_of(x)).backward()
        optimizer.step()
        return loss

    in_pieces, compiled = mp.microbatch(lambda x: (model(x) ** 2).mean(), 2, combine="mean"), mp.jit(step)
    for _ in range(3):
        loss = compiled(in_pieces, ours, mp.shard_tensor(x, mesh, [mp.Shard(0)]))
        close(loss, values(step(lambda x: (module(x) ** 2).mean(), theirs, x)), 1e-4)


@pytest.mark.mpi
def test_a_megatron_block_needs_one_all_reduce():
    mesh = mp.make_mesh(tp=-1)
    model = mp.from_torch(nn.Sequential(nn.Linear(4, 24), nn.GELU(), nn.Linear(24, 4), nn.Tanh()))
    mp.parallelize(model, mesh, {"0.*": [mp.Shard(0)], "2.weight": [mp.Shard(1)]})
    with mp.record_collectives() as log:
        model(mp.ones((3, 4)))
    assert kinds(log) == ["all_reduce"] * (mp.world_size() > 1)


@both_ways
def test_hooks_see_and_replace_results(run):
    module, x = chain().eval(), torch.randn(5, 4)
    model = mp.from_torch(module)
    call = run(model)
    close(call(mp.tensor(x)), values(module(x)))
    for net in model, module:
        net[2].register_forward_hook(lambda layer, args, result: result + args[0] * 2)
    close(call(mp.tensor(x)), values(module(x)))
    model[3].register_forward_hook(lambda layer, args, result: result[:1])
    with pytest.raises(mp.TraceError, match="must keep"):
        call(mp.tensor(x))


@both_ways
def test_a_child_can_be_replaced_by_a_native_or_an_imported_module(run):
    module, x = chain().eval(), torch.randn(5, 4)
    model = mp.from_torch(module)
    module[0], module[2], module[4] = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)
    model[0], model[2], model[4] = mp.from_torch(module[0]), mp.tanh, mp.nn.Linear(6, 2)
    model[3] = mp.nn.Sequential(model[3])
    model[4].load_state_dict({"weight": module[4].weight.T, "bias": module[4].bias})
    result = run(model)(mp.tensor(x))
    result.sum().backward()
    module(x).sum().backward()
    close(result, values(module(x)))
    close(model[0].weight.grad, values(module[0].weight.grad))


@both_ways
def test_autocast_rounds_products_and_keeps_gradients_wide(run):
    def forward(self, x):
        y = self.net(x)
        with torch.autocast("cpu", enabled=False):
            return y, y.float() @ self.net.weight

    module, x = Calling(forward, net=nn.Linear(4, 6)), torch.randn(5, 4)
    model = mp.from_torch(module)
    results = run(mp.autocast(mp.bfloat16)(lambda x: model(x)))(mp.tensor(x))
    with torch.autocast("cpu", torch.bfloat16):
        expected = module(x)
    results[1].sum().backward()
    assert [y.dtype for y in (*results, model.net.weight.grad)] == [mp.bfloat16, mp.float32, mp.float32]
    close(results[0], values(expected[0]))
    close(results[1], results[0].numpy().astype(np.float32) @ values(module.net.weight))


@pytest.mark.mpi
def test_a_meta_module_is_filled_block_by_block(tmp_path):
    from mpipar._runtime.session import session

    path, module = session().world.share(tmp_path, "a folder")[0] / "net.safetensors", chain().eval()
    mp.save(path, mp.from_torch(module))
    with torch.device("meta"):
        model = cut_everywhere(mp.from_torch(chain().eval()), square_mesh())
    with pytest.raises(mp.ArgumentError, match=r"0\.weight was on the meta device.*mp\.load"):
        model(mp.ones((2, 4)))
    mp.load(path, model)
    close(model(mp.ones((2, 4))), values(module(torch.ones(2, 4))))
