"""A jitted function against the same function run eagerly, when Python objects change around it and inside it."""

import argparse
import collections
import dataclasses
import functools
import gc
import types
import weakref

import numpy as np
import pytest
from oracles import close, distinct, eagerly_and_compiled, square_mesh

import mpipar as mp

pytestmark = pytest.mark.mpi
SCALE = 1


def rows(array):
    return mp.shard_tensor(np.float32(array), square_mesh(), {"y": mp.Shard(0)})


def counted_jit(function):
    traces = []
    return mp.jit(lambda *args: traces.append(1) or function(*args)), traces


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slotted:
    __slots__ = ("value", "other")

    def __init__(self, value, other=None):
        self.value, self.other = value, other


class Holder(mp.nn.Module):
    def __init__(self, **fields):
        vars(self).update(fields)


class Fields(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class OwnNamespace(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


@dataclasses.dataclass
class Record:
    value: object
    other: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object
    other: object = None


Named = collections.namedtuple("Named", "value other")
MUTABLE = [Plain, Slotted, Holder, Fields, OwnNamespace, Record, types.SimpleNamespace, argparse.Namespace]
TREES = [Fields, OwnNamespace, Record, Frozen, Named]


@pytest.mark.parametrize("kind", MUTABLE)
@pytest.mark.parametrize("passed", [True, False])
def test_a_replaced_field_is_noticed(kind, passed):
    state, x = kind(value=rows([1, 2, 3]), other=2), rows([1, 10, 100])
    f = mp.jit((lambda s, x: (s.value * x).sum() * s.other) if passed else lambda _, x: state.value @ x * state.other)
    found = [f(state if passed else None, x).item()]
    for name, value in ("value", rows([3, 2, 1])), ("other", -1), ("value", mp.ones(3)), ("other", mp.tensor(0.5)):
        setattr(state, name, value)
        found.append(f(state if passed else None, x).item())
    assert found == [642, 246, -123, -111, 55.5]


@pytest.mark.parametrize("kind", MUTABLE)
def test_a_rebound_field_is_written_on_every_call_of_one_trace(kind):
    def step(state, x):
        state.other, state.value = state.value, 0.5 * state.value + x

    first = rows([0, 8, 16])
    (step, traces), state = counted_jit(step), kind(value=first, other=None)
    for _ in range(4):
        step(state, rows([1, 2, 3]))
    close(state.value, [1.875, 4.25, 6.625])
    close(state.other, [1.75, 4.5, 7.25])
    close(first, [0, 8, 16])
    assert len(traces) <= 2  # a dict's unread entry counts, and starts as None


def test_containers_inside_a_module_are_state():
    class Memory(mp.nn.Module):
        def __init__(self):
            self.pair, self.seen, self.named = (mp.zeros(3), mp.ones(3)), [], {"calls": 0}

        def forward(self, x):
            self.pair = self.pair[1], self.pair[0] + x
            self.seen.append(x.sum())
            self.named = {"calls": self.named["calls"] + 1}
            return sum(self.seen) * self.named["calls"] + self.pair[0]

    eager, compiled = Memory(), mp.jit(Memory())
    for k in range(4):
        close(compiled(rows([k, 1, 2])), eager(rows([k, 1, 2])).numpy())
    assert [x.item() for x in compiled.seen] == [3, 4, 5, 6] and compiled.named == {"calls": 4}


def test_variables_are_followed(monkeypatch):
    total, offset = mp.zeros(()), 0

    def helper(x):
        return x * SCALE + offset

    @mp.jit
    def add(x):
        nonlocal total
        total = total + helper(x).sum()

    add(rows([1, 2]))
    monkeypatch.setitem(globals(), "SCALE", 10)
    add(rows([1, 2]))
    offset = 100
    add(rows([1, 2]))
    assert total.item() == 3 + 30 + 230


def test_what_is_not_read_does_not_trace_again():
    model = Holder(layer=mp.nn.Linear(3, 1), steps=0)
    trainer = Plain(model=model, losses=[], steps=0)
    step, traces = counted_jit(lambda t, x: t.model.layer(x).sum() + len(t.model.parameters()))
    for _ in range(3):
        trainer.losses.append(step(trainer, rows([[1, 2, 3]])).item())
        trainer.steps, model.steps = trainer.steps + 1, model.steps + 1
    assert len(traces) == 1


def test_a_module_is_followed_however_it_is_reached():
    model, x = mp.nn.Sequential(mp.nn.Linear(2, 2), mp.nn.Dropout(0)), rows(distinct(5, 2))
    hidden = weakref.ref(model)
    f = mp.jit(lambda x: hidden()(x))
    changes = [
        lambda: setattr(model[0], "weight", mp.nn.Parameter(np.float32([[1, 2], [3, 4]]))),
        lambda: setattr(model[0], "bias", None),
        lambda: setattr(model, "2", mp.tanh),
        lambda: setattr(model, "0", mp.nn.Linear(2, 3)),
        lambda: setattr(model[0], "forward", lambda x: -x),
        lambda: setattr(model[1], "p", 1),
        model.eval,
    ]
    for change in [lambda: None, *changes]:
        change()
        close(f(x), model(x).numpy())


def test_a_mode_that_is_set_inside_is_set_on_every_call():
    model = mp.nn.Dropout(1)
    evaluate = mp.jit(lambda x: model.eval()(x))
    for _ in range(2):
        assert evaluate(rows([1, 2])).tolist() == [1, 2] and not model.training
        model.train()


def test_an_array_attribute_that_is_changed_in_place_is_noticed():
    model = Holder(mask=np.ones(3, np.float32))
    f = mp.jit(lambda x: (x * model.mask).sum())
    assert f(rows([1, 2, 4])).item() == 7
    model.mask[1] = 0
    assert f(rows([1, 2, 4])).item() == 5


@eagerly_and_compiled
def test_a_buffer_that_is_also_held_elsewhere_keeps_both_meanings(run):
    model = Holder(average=rows([1, 2]))
    first = weakref.ref(kept := model.average)

    def step():
        model.average = model.average + first()

    step = run(step)
    for _ in range(3):
        step()
    assert (model.average.tolist(), kept.tolist()) == ([4, 8], [1, 2])


def test_one_dict_passed_twice_sees_its_own_writes():
    @mp.jit
    def write(a, b):
        a["x"] = a["x"] + 1
        return a, b["x"] * 1

    a, b = {"x": mp.zeros(())}, {"x": mp.zeros(())}
    assert [write(*pair)[1].item() for pair in ((a, b), (a, a), (b, a))] == [0, 2, 2]
    assert write(a, b)[0] is a


def test_a_write_reaches_a_dict_through_a_nested_jit_and_a_stage():
    class Add(mp.nn.Module):
        def forward(self, state):
            state["total"] = state["total"] + state["x"].sum()

    stage = mp.parallelize(Add(), mp.make_mesh(pp=-1).select(pp=-1))
    inner, state = mp.jit(stage), {"total": mp.zeros(()), "x": np.float32([1, 2])}
    for run in stage, inner, mp.jit(lambda state: inner(state)):
        run(state)
    assert state["total"].item() == 9 and type(state["x"]) is np.ndarray


@eagerly_and_compiled
def test_a_gradient_flows_through_rebound_state(run):
    cell = Holder(w=mp.nn.Parameter(np.float32(2)), h=mp.ones(()))
    step = run(lambda: setattr(cell, "h", cell.h * cell.w))
    for _ in range(3):
        step()
    cell.h.backward()
    assert (cell.h.item(), cell.w.grad.item()) == (8, 12)


def test_a_cached_table_is_made_once_and_a_new_parameter_is_refused():
    class Lazy(mp.nn.Module):
        @functools.cached_property
        def table(self):
            return mp.arange(8.0)

    model = Lazy()
    f = mp.jit(lambda x: (x + model.table[: len(x)]).sum())
    assert [f(rows([0] * n)).item() for n in (3, 4, 3)] == [3, 6, 3] and model.table.tolist() == list(range(8))
    with pytest.raises(mp.TraceError, match="make it before"):
        mp.jit(lambda: setattr(model, "w", mp.nn.Parameter(mp.ones(2) * 2)))()
    assert not hasattr(model, "w")


def test_a_failed_call_and_a_plan_rebind_nothing():
    model = Holder(total=(before := mp.zeros(())))

    @mp.jit
    def step(index):
        model.total = model.total + mp.arange(3.0)[index].sum()

    step.plan(np.array([1]))
    with pytest.raises(IndexError):
        step(np.array([3]))
    assert model.total is before and "__getattribute__" not in vars(Holder)


@pytest.mark.parametrize("kind", TREES)
def test_containers_keep_their_types_in_every_transformation(kind):
    def swap(tree):
        assert type(tree) is kind
        return kind(value=tree.other * 2, other=tree.value + 1)

    x, y = distinct(4, dtype=np.float32), distinct(4, seed=1, dtype=np.float32)
    stage = mp.parallelize(Holder(forward=swap), mp.make_mesh(pp=-1).select(pp=0))
    for function in mp.jit(swap), mp.recompute(swap), mp.microbatch(swap, 2, combine="concat"), stage:
        result = function(kind(value=rows(x), other=rows(y)))
        assert type(result) is kind
        close(result.value, 2 * y), close(result.other, x + 1)
    gradient = mp.grad(lambda tree: (tree.value * tree.other).sum())(kind(value=rows(x), other=y))
    assert type(gradient) is kind
    close(gradient.value, y), close(gradient.other, x)


def test_new_records_with_arrays_share_a_trace():
    f, traces = counted_jit(lambda batch: batch.value.sum() * batch.other)
    assert [f(Record(np.full(2, k), 10)).item() for k in range(3)] == [0, 20, 40] and len(traces) == 1


@eagerly_and_compiled
def test_augmented_assignment_writes_to_leaves_under_no_grad_only(run):
    leaves = [mp.nn.Parameter(rows([2, 4])), mp.tensor([2.0, 4.0], requires_grad=True)]
    plain = mp.ones(2)

    def step():
        for p in [*leaves, plain]:
            h = p
            h += 100
            with mp.no_grad():
                p -= 1
                p *= 3
                p /= 2
                p **= 2

    run(step)()
    assert [x.tolist() for x in leaves] == [[2.25, 20.25]] * 2 and plain.tolist() == [1, 1]
    assert all(x.requires_grad for x in leaves)


def test_the_cache_keeps_no_model_alive(request):
    gc.disable()  # or an earlier collection may do half of the work
    request.addfinalizer(gc.enable)

    class Net(mp.nn.Linear):
        @mp.jit
        def step(self, x):
            self(x).sum().backward()
            self.optimizer.step()

    model = Net(2, 2)
    model.optimizer = mp.optim.AdamW(model.parameters())
    model.step(rows([[1, 2]]))
    alive = [weakref.ref(x) for x in (model, model.weight, *model.optimizer.state_dict().values())]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in alive)


def test_one_rank_may_trace_again_alone_if_the_plan_stays_the_same():
    model = Holder(verbose=False)
    total = mp.jit(lambda x: (model.verbose, x.sum())[1])
    for step in range(3):
        model.verbose = mp.rank() == 0 and step == 1
        assert total(rows([1, 2, 4])).item() == 7


@pytest.mark.parametrize("kind", [Plain, Slotted, Holder, types.SimpleNamespace, argparse.Namespace])
def test_an_object_made_around_results_is_made_anew_by_every_call(kind):
    model = Holder()

    def make(x):
        model.last = kind(value=x * 2, other=collections.UserDict(x=x))
        model.last.other["owner"] = model.last
        return model.last

    make, traces = counted_jit(make)
    made = [make(rows([k, 1])) for k in range(3)]
    assert [(x.value.tolist(), x.other["x"].tolist()) for x in made] == [([2 * k, 2], [k, 1]) for k in range(3)]
    assert model.last is made[2] and all(type(x) is kind and x.other["owner"] is x for x in made) and len(traces) == 1


def test_variables_that_are_changed_and_used_are_state():
    step, table, counter, pending, keys, is_first = 0, {"step": 0}, Plain(step=0), [1, 2, 3], [], True

    def by_name(x):
        nonlocal step
        step += 1
        return x * step

    def by_key(x):
        table["step"] += 1
        return x * table["step"]

    def by_attribute(x):
        counter.step += 1
        return x * counter.step

    def by_flag(x):
        nonlocal is_first
        scale, is_first = 1 if is_first else 2, False
        return x * scale

    cases = by_name, by_key, by_attribute, lambda x: x * pending.pop(0), lambda x: keys.append(x) or sum(keys), by_flag
    found = [[f(rows([1])).item() for _ in range(3)] for f in map(mp.jit, cases)]
    assert found == [[1, 2, 3]] * 5 + [[1, 2, 2]]


def test_counters_and_logs_are_kept_only_while_tracing_and_hide_no_setting():
    calls, settings, counter, shapes, array = 0, {"scale": 1, "a": 0, "b": 0}, Plain(calls=0), set(), np.zeros(1)

    @mp.jit
    def scaled(x):
        nonlocal calls
        calls += 1
        settings["a"] += 1
        settings["b"] = settings["b"] + 1
        settings["shape"] = x.shape
        counter.calls += 1
        array[0] += 1
        shapes.add(x.shape)
        return x * settings["scale"]

    found = []
    for settings["scale"] in 1, 1, 5, 5:
        found.append(scaled(rows([2])).item())
    assert found == [2, 2, 10, 10]
    assert (calls, settings["a"], settings["b"], counter.calls, array[0], shapes) == (2, 2, 2, 2, 2, {(1,)})


def test_entries_of_a_variable_that_are_not_named_do_not_trace_again():
    state = {"w": rows([1, 2]), "scale": 1, "step": 0, "losses": []}
    f, traces = counted_jit(lambda: state["w"].sum() * state["scale"])
    for step in range(4):
        state["losses"].append(f().item())
        state.update({"step": step, "scale": 1 + (step > 0), f"saved{step}": True})
    assert state["losses"] == [3, 3, 6, 6] and len(traces) == 2


def test_arrays_and_sets_in_a_module_are_written_in_place():
    model = Holder(count=(count := np.zeros(1, np.float32)), seen=(seen := set()))

    @mp.jit
    def step(x):
        model.count += 1
        model.seen.add(len(model.seen))
        return x * model.count + len(model.seen)

    for _ in range(2):
        assert [step(rows([10])).item() for _ in range(3)] == [11, 22, 33]
        assert model.count is count and count[0] == 3 and seen == {0, 1, 2}
        count.fill(0), seen.clear()


def test_defaults_inherited_and_static_methods_and_proxies_are_followed():
    a, b, c, d = 1, 1, {"scale": 1}, {"scale": 1}

    class Base(mp.nn.Module):
        view = types.MappingProxyType(d)

        def forward(self, x, settings=c):
            return x * a * settings["scale"] * self.view["scale"]

    class Derived(Base):
        scale = staticmethod(lambda: b)

        def forward(self, x):
            return super().forward(x) * self.scale()

    f, x = mp.jit(Derived()), rows([1])
    assert f(x).item() == 1
    a = 2
    assert f(x).item() == 2
    b = 3
    assert f(x).item() == 6
    c["scale"] = 5
    assert f(x).item() == 30
    d["scale"] = 7
    assert f(x).item() == 210


@pytest.mark.parametrize("make", [lambda k: [k] * 100, lambda k: {k: None}])
def test_equal_entries_and_keys_of_other_types_are_told_apart(make):
    f = mp.jit(lambda values: mp.tensor(list(values)))
    assert [f(make(k)).dtype for k in (1, 1.0, True)] == [mp.int64, mp.float32, np.bool_]


def test_large_data_is_known_by_identity_and_length_unless_it_is_written():
    model = Holder(data=[(k, "text") for k in range(5000)], counts=[0] * 5000)
    size = mp.jit(lambda x: x * len(model.data))
    assert size(rows([1])).item() == 5000 and len(size._cache.entries[0].compiled.guards._guards) < 50
    model.data.pop()
    assert size(rows([1])).item() == 4999

    @mp.jit
    def count(x):
        model.counts[7] += 1
        return x * model.counts[7]

    assert [count(rows([1])).item() for _ in range(3)] == [1, 2, 3]


def test_a_container_that_holds_itself_passes_through_a_nested_jit():
    tree = {"x": np.float32([1, 2])}
    tree["all"] = tree
    inner = mp.jit(lambda tree: tree["all"]["x"] * 2)
    assert mp.jit(lambda: inner(tree))().tolist() == [2, 4]


@eagerly_and_compiled
def test_micro_batches_write_to_a_container_without_tensors(run):
    def total(x, sizes):
        sizes.append(len(x))
        return x.sum()

    sizes = []
    assert run(mp.microbatch(total, 2, combine="sum"))(rows([1, 2, 4]), sizes).item() == 7 and sizes == [2, 1]
