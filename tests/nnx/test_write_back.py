"""What a gated function does to its module arrives there as it does with no gate."""

import functools

import flax
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxreg.nnx as ours
from tests.helpers import assert_close, normal

X = normal(2, 4)


@flax.struct.dataclass
class Record:
    value: jax.Array
    is_first: bool = flax.struct.field(pytree_node=False, default=True)


class Holder(nnx.Module):
    def __init__(self):
        zero = jnp.zeros(())
        self.dense = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        self.first = self.second = nnx.BatchStat(zero + 1, seen=False)
        self.third, self.list, self.nothing = nnx.BatchStat(zero), nnx.List(), nnx.data(None)
        self.pair, self.record = nnx.data((0, zero)), nnx.data(Record(zero))
        self.cache = nnx.data({"place": 0, "keys": zero, "values": zero})


def sets(name, value):
    return lambda own, y: setattr(own, name, value(own, y))


CHANGES = {
    "a function": sets("activation", lambda own, y: jnp.tanh),
    "untied": sets("second", lambda own, y: nnx.BatchStat(own.first[...] + y)),
    "tied": sets("third", lambda own, y: own.first),
    "tied to an earlier name": sets("alias", lambda own, y: own.dense),
    "another type": sets("third", lambda own, y: nnx.Cache(own.third[...] + y)),
    "a tuple": sets("pair", lambda own, y: (own.pair[0] + 1, own.pair[1] + y)),
    "a dataclass": sets("record", lambda own, y: Record(y, is_first=False)),
    "in place of None": sets("nothing", lambda own, y: (y, -y)),
    "a new module": sets("metric", lambda own, y: nnx.metrics.Average()),
    "a new holder of an old module": sets("list", lambda own, y: nnx.List([own.dense])),
    "a dict": lambda own, y: own.cache.update(place=own.cache["place"] + 1, keys=y, values=None),
    "appended": lambda own, y: own.list.append(nnx.Intermediate(y)),
    "metadata": lambda own, y: own.first.set_metadata(seen=True),
}


def branch(change, own, x):
    y = own.dense(x)
    change(own, y.mean())
    return y


@pytest.mark.parametrize("whole", [False, True], ids=["residual", "gate_residuals"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_kept_branch_changes_its_module_as_the_ungated_code_does(name, whole):
    plain, gated, change = Holder(), Holder(), CHANGES[name]
    dense, options = gated.dense, {"rate": 0.0, "mode": "batch", "deterministic": False}
    for _ in range(2):
        branch(change, plain, X)
        if whole:
            model = lambda own, x: x + branch(change, own, x)  # noqa: E731
            ours.gate_residuals(None, model, gated, X, gates=[True], **options)
        else:
            ours.residual(None, lambda *args: branch(change, *args), gated, X, gate=True, **options)
    (got, structure), (want, expected) = (jax.tree.flatten(nnx.split(m)) for m in (gated, plain))
    assert structure == expected and gated.dense is dense
    assert_close(got, want)


def test_a_dropped_branch_that_gives_its_weights_a_new_name_keeps_them():
    holder, fn = Holder(), lambda *args: branch(CHANGES["tied to an earlier name"], *args)
    ours.residual(None, fn, holder, X, gate=False, rate=0.5, mode="batch", deterministic=False)
    assert holder.alias is holder.dense
    assert_close(holder.dense(X), Holder().dense(X))


def test_a_variable_may_be_an_argument():
    def fn(own, x, total):
        total[...] += x.sum()
        return x + own.dense(x)

    total, options = nnx.Variable(jnp.zeros(())), {"mode": "batch", "deterministic": False}
    ours.gate_residuals(None, fn, Holder(), X, total, rate=0.5, gates=[True], **options)
    assert_close(total[...], X.sum())


def test_modules_may_stand_anywhere_in_the_arguments_but_may_not_change_in_x():
    def write(own, x, holder):
        holder.pair = 1, own.dense(x).sum()
        return x + own.dense(x)

    holder, options = Holder(), {"rate": 0.0, "mode": "batch", "deterministic": False}
    nested = lambda own, x, more: write(own, x, more["caches"][0])  # noqa: E731
    ours.gate_residuals(None, nested, Holder(), X, {"caches": [holder]}, gates=[True], **options)
    assert_close(holder.pair, (1, Holder().dense(X).sum()))

    with pytest.raises(ValueError, match="changes an NNX object in x"):
        fn = lambda own, x: write(own, *x)  # noqa: E731
        ours.gate_residuals(None, fn, Holder(), (X, Holder()), gates=[True], **options)


def test_a_draw_from_rngs_in_x_fails_with_the_way_out():
    noisy = lambda own, x: x[0] + own.dense(x[0]) * x[1].normal(X.shape)  # noqa: E731
    options = {"rate": 0.0, "mode": "batch", "deterministic": False, "gates": [True]}
    with pytest.raises(AttributeError, match="Pass that object as a further argument"):
        ours.gate_residuals(None, noisy, Holder(), (X, nnx.Rngs(0)), **options)


def test_a_change_to_a_container_is_never_lost():
    def counting(own, x, counts):
        counts["calls"] = counts.get("calls", 0) + 1
        return x + own["holder"].dense(x)

    options = {"rate": 0.0, "mode": "batch", "deterministic": False, "gates": [True]}
    module, plain = {"holder": Holder()}, {}
    ours.gate_residuals(None, counting, module, X, plain, **options)
    assert plain == {"calls": 1}
    with pytest.raises(ValueError, match="changes a list or a dict"):
        ours.gate_residuals(None, counting, module, X, {"rngs": nnx.Rngs(0)}, **options)
    with pytest.raises(ValueError, match="changes a list or a dict"):
        ours.gate_residuals(None, lambda own, x: counting(own, x, own), module, X, **options)


def test_the_table_of_a_module_knows_its_state_and_leaves_it_as_it_was():
    def block(own, x):
        return x + own["norm"](own["dense"](x))

    module = {"dense": Holder().dense, "norm": nnx.BatchNorm(X.shape[-1], rngs=nnx.Rngs(0))}
    once = ours.find_residuals(block, module, X)
    twice = ours.find_residuals(lambda own, x: [block(own, view) for view in x], module, (X, -X))
    assert [(found.share, found.weights) for found in once] == [(1, "dense/kernel")]
    assert "merges the branches" in str(twice) and not any(found.share for found in twice)
    assert not module["norm"].mean[...].any()


def gated_once(change, holder, whole, gate):
    options = {"rate": 0.0, "mode": "batch", "deterministic": False}
    if whole:
        model = lambda own, x: x + branch(change, own, x)  # noqa: E731
        return ours.gate_residuals(None, model, holder, X, gates=[gate], **options)
    fn = lambda *args: branch(change, *args)  # noqa: E731
    return ours.residual(None, fn, holder, X, gate=gate, **options)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("box", [nnx.BatchStat, nnx.data])
def test_a_dropped_branch_keeps_a_value_that_gains_or_loses_its_variable(box, whole):
    holder = Holder()
    holder.mean = box(jnp.full((), 5.0))
    other = (lambda new: new) if box is nnx.BatchStat else nnx.BatchStat
    gated_once(sets("mean", lambda own, y: other(own.mean[...] + y)), holder, whole, False)
    assert holder.mean[...] == 5


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("flag", [True, "calibrated"])
def test_a_write_that_a_python_flag_allows_only_once_is_refused(flag, whole):
    def initialise(own, y):
        if not hasattr(own, "is_ready"):
            own.third[...], own.is_ready = y, flag

    def train(own, y):
        own.third[...], own.is_training = y, True

    with pytest.raises(ValueError, match="no longer writes third"):
        gated_once(initialise, Holder(), whole, False)
    gated_once(train, holder := Holder(), whole, True)
    assert holder.is_training and holder.third[...] != 0


def test_what_is_captured_inside_the_function_is_returned_like_any_result():
    class Block(Holder):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "total", (y := self.dense(x)).sum())
            return x + y

    options = {"rate": 0.0, "mode": "batch", "deterministic": False, "gates": [False, True]}
    model, fn = (
        nnx.Sequential(Block(), Block()),
        nnx.capture(lambda own, x: own(x), nnx.Intermediate),
    )
    y, sown = ours.gate_residuals(None, fn, model, X, **options)
    assert_close((y, jax.tree.leaves(sown)), (X + Holder().dense(X), [Holder().dense(X).sum()] * 2))


@pytest.mark.parametrize("holder", [nnx.Dict, nnx.data])
def test_the_layers_of_a_dict_run_in_their_own_order(holder):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.layers = holder({name: nnx.Linear(4, 4, rngs=rngs) for name in ("up", "down")})

        def __call__(self, x, more):
            for layer in *self.layers.values(), *more.values():
                x = x + jnp.tanh(layer(x))
            return x

    net, more = Net(nnx.Rngs(0)), dict(Net(nnx.Rngs(1)).layers)
    options = {"rate": 0.0, "mode": "batch", "deterministic": False, "gates": [True] * 4}
    assert_close(ours.gate_residuals(None, Net.__call__, net, X, more, **options), net(X, more))
    assert list(net.layers) == ["up", "down"]


def test_a_module_may_gate_itself_while_it_loops_over_its_settings():
    class Net(nnx.Module):
        def __init__(self):
            self.dense, self.rates = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), dict.fromkeys("cba", 0.0)

        def __call__(self, x):
            for rate in self.rates.values():
                options = {"rate": rate, "mode": "batch", "deterministic": True}
                x = ours.residual(None, lambda own, x: own.dense(x), self, x, **options)
            return x

    net = Net()
    want = functools.reduce(lambda x, _: x + net.dense(x), range(3), X)
    assert_close(net(X), want)
