"""Optimizer state across a resume: whose it is, and who has none."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
from files import STORED, common
from oracles import close
from safetensors.numpy import load_file

import mpipar as mp

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error:.*goes by position")]
SLOPES = {"a": 1.0, "b": -2.0, "c": 4.0}
RAMP = np.arange(1.0, 6)


@pytest.fixture
def path(tmp_path):
    return common(tmp_path) / "run.safetensors"


class Run:
    """Weights that start at 0 and have constant gradients, in groups such as ["ab", "c"], under momentum 0.5."""

    def __init__(self, groups, rates=(1, 1, 1), frozen="", compiled=False, momentum=0.5):
        self.model, mesh = mp.nn.Module(), mp.make_mesh(x=-1)
        for name in "".join(groups):
            weight = mp.zeros(5, mp.float64, mesh=mesh, placements=[mp.Shard(0)])
            setattr(self.model, name, mp.nn.Parameter(weight, requires_grad=name not in frozen))
        groups = [{"params": [getattr(self.model, n) for n in names], "lr": lr} for names, lr in zip(groups, rates)]
        self.optimizer = mp.optim.SGD(groups, 1, momentum)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.step = mp.jit(self._step) if compiled else self._step

    def _step(self):
        sum((SLOPES[name] * RAMP * p).sum() for name, p in self.model.named_parameters()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, **distances):
        """After one step at rate 1 a weight has gone 1 gradient, after two 2.5, and after three 4.25."""
        for name, distance in distances.items():
            close(getattr(self.model, name), -distance * SLOPES[name] * RAMP)


def stepped(*args, **options):
    run = Run(*args, **options)
    run.step()
    return run


def warning(match):
    """Rank 0 gives it."""
    return pytest.warns(UserWarning, match=match) if mp.rank() == 0 else nullcontext()


@pytest.mark.parametrize("groups", [["ab", "c"], ["ba", "c"], ["c", "ba"], ["b", "c", "a"]])
@pytest.mark.parametrize("part", [lambda optimizer: optimizer, lambda optimizer: optimizer.state_dict()])
def test_state_and_rates_follow_names(path, groups, part):
    old, new = stepped(["ab", "c"], rates=(1, 0.1)), Run(groups, rates=(7, 7, 7))
    mp.save(path, {"optimizer": part(old.optimizer), "model": old.model})
    mp.load(path, {"model": new.model, "optimizer": part(new.optimizer)})
    new.step()
    new.check(a=2.5, b=2.5, c=0.25)


def test_names_are_those_in_the_file(path):
    mp.save(path, stepped(["abc"]).state)
    new = Run(["cba"])
    state = {"net": new.model, "opt": new.optimizer}
    mp.load(path, state, rename=lambda key: key.replace("net.", "model.").replace("opt.", "optimizer."))
    new.step()
    new.check(a=2.5, b=2.5, c=2.5)


def test_a_tied_weight_is_found_under_either_name(path):
    old, new = stepped(["ab"]), Run(["ba"])
    mp.save(path, old.state)
    mp.load(path, {"alias": new.model.a} | new.state)
    new.step()
    new.check(a=2.5, b=2.5)


@pytest.mark.parametrize("together", [False, True])
def test_without_names_state_follows_values(path, together):
    old, new, weights = stepped(["ab", "c"], rates=(1, 0.1)), Run(["c", "ba"]), path.with_name("weights")
    mp.save(weights, old.model)
    mp.save(path, old.state if together else {"optimizer": old.optimizer})
    mp.load(weights, new.model)
    mp.load(path, {"optimizer": new.optimizer}, strict=not together)
    new.step()
    new.check(a=2.5, b=2.5, c=0.25)


def test_state_that_only_position_can_place_gets_a_warning(path):
    mp.save(path, stepped(["ab"]).optimizer)
    new = Run(["ab"])
    with warning("'parameter 0', 'parameter 1', so it goes by position"):
        mp.load(path, new.optimizer)
    new.step()
    new.check(a=1.5, b=1.5)


def test_state_never_goes_to_a_parameter_of_another_name(path):
    mp.save(path, stepped(["ab"]).state)
    new = Run(["ca"])
    with pytest.raises(mp.FormatError, match="missing in the file: .*momentum of model.c"):
        mp.load(path, new.state)
    with warning("nothing for 'model.c'.*momentum of model.c"):
        mp.load(path, new.state, strict=False)
    new.step()
    new.check(a=2.5, c=1)


def test_what_the_file_cannot_answer_is_an_error(path):
    mp.save(path, stepped(["a", "b"], rates=(1, 0.1)).state)
    with pytest.raises(mp.FormatError, match="different learning rates"):
        mp.load(path, Run(["ab"]).state)
    mp.save(path, stepped(["a", "b"], momentum=0).state)
    mp.load(path, Run(["ab"], momentum=0).state)
    with pytest.raises(mp.FormatError, match="missing in the file: .*momentum of model.a"):
        mp.load(path, Run(["a", "b"]).state)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_weight_has_no_state_until_it_is_trained(path, compiled):
    run = stepped(["ab"], frozen="a", compiled=compiled)
    mp.save(path, run.state)
    assert list(run.optimizer.state_dict()) == ["state.1.momentum", "state.1.step", "lr.0"]
    assert not any(".state.0." in key for key in load_file(path))
    resumed = [Run(["ba"], frozen=frozen, compiled=compiled) for frozen in ("a", "")]
    for again in [run, *resumed, run]:  # the second time, `run` must forget the state that it has gained
        mp.load(path, again.state)
        again.model.a.requires_grad = True
        again.step()
        again.check(a=1, b=2.5)


def test_a_weight_that_is_frozen_for_a_while_keeps_its_state(path):
    run = stepped(["ab"])
    run.model.a.requires_grad = False
    for _ in range(2):
        mp.save(path, run.state)
        run = Run(["ba"], frozen="a")
        mp.load(path, run.state)
    run.model.a.requires_grad = True
    run.step()
    run.check(a=2.5, b=2.5)


def test_state_dict_is_still_a_dict_by_position(path):
    run = stepped(["ab"], frozen="a")
    own = run.optimizer.state_dict()
    assert own["state.0.momentum"].shape == (5,) and type(copy.deepcopy(own)) is dict
    with pytest.raises(KeyError):
        own["state.2.momentum"]
    del own["lr.0"]
    mp.save(path, own, rename={"state.1.step": None})
    assert list(load_file(path)) == ["state.1.momentum"]


def test_a_subclass_may_add_to_its_state_dict(path):
    class Counting(mp.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"count": mp.ones(2)}

    mp.save(path, Counting([mp.nn.Parameter(RAMP)]))
    assert set(load_file(path)) == {"count", "lr.0"}


@pytest.mark.parametrize("part", [lambda optimizer: optimizer, lambda optimizer: optimizer.state_dict()])
@pytest.mark.parametrize("frozen", ["a", "ab", ""])
def test_version_1_opens_with_its_state_for_frozen_weights(path, part, frozen):
    """mpipar 0.1.0 wrote the file from `stepped(["ab", "c"], rates=(1, 0.1), frozen="a")`."""
    run = Run(["ab", "c"], frozen=frozen)
    with warning("goes by position"):
        mp.load(STORED / "optimizer_v1.safetensors", run.state | {"optimizer": part(run.optimizer)})
    assert ("state.0.momentum" in run.optimizer.state_dict()) == (not frozen)
    run.model.a.requires_grad = run.model.b.requires_grad = True
    run.step()
    run.check(a=1, b=2.5, c=0.25)


def test_the_stored_file_of_version_2_opens():
    """It holds the same run as that of version 1."""
    run = Run(["c", "ba"])
    mp.load(STORED / "optimizer_v2.safetensors", run.state)
    run.step()
    run.check(a=1, b=2.5, c=0.25)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_group_added_later_is_trained_and_saved(path, compiled):
    run = Run(["a"], compiled=compiled)
    run.model.b = mp.nn.Parameter(np.zeros(5))
    run.step()
    run.step()  # b has a gradient now, so only the new group can make the next step trace again
    run.model.b.grad = 0 * RAMP
    run.optimizer.add_param_group({"params": run.model.b, "lr": 0.1})
    run.step()
    run.check(a=4.25, b=0.1)
    mp.save(path, run.state)
    run = Run(["b", "a"])
    mp.load(path, run.state)
    run.step()
    run.check(b=0.25)


def test_an_added_group_is_sharded_and_scheduled_and_a_bad_one_changes_nothing():
    mesh = mp.make_mesh(dp=-1)
    a, b = (mp.nn.Parameter(mp.ones(24, mesh=mesh, placements=[mp.Replicate()])) for _ in range(2))
    optimizer = mp.optim.AdamW([a], 0.5, shard_over="dp")
    for group, words in [
        ({"params": [b, a]}, "twice"),
        ({"params": [b], "lr": -1}, "learning rate"),
        ({"params": [b, mp.nn.Parameter(RAMP)]}, "no such axis"),
        ([b], "is a dict"),
    ]:
        with pytest.raises(mp.Error, match=words):
            optimizer.add_param_group(group)
    with pytest.raises(mp.TraceError, match="between two steps"):
        mp.jit(lambda: optimizer.add_param_group({"params": b}))()
    optimizer.add_param_group({"params": b, "lr": 0.25})
    optimizer.lr = 1
    assert [group["lr"] for group in optimizer.param_groups] == [1, 0.5]
    assert optimizer.state_dict()["state.1.exp_avg"].placements == [mp.Shard(0)]
