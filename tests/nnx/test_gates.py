import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreg
import jaxreg.nnx as ours
from jaxreg.nnx._in_place import layer_drop
from tests.helpers import KEY, assert_close, normal

X = normal(8, 4) + 1


class Branch(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = ours.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = ours.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


def make(**options):
    rngs = nnx.Rngs(0)
    return ours.Residual(Branch(rngs), **{"rate": 0.3, "mode": "batch", "rngs": rngs, **options})


def state_of(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.Any(nnx.BatchStat, nnx.RngCount)))


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("execution", ["skip", "mask"])
def test_state_changes_only_in_a_kept_branch(execution, graph):
    def differentiate(module, fn):
        graphdef, params, rest = nnx.split(module, nnx.Param, ...)

        def loss(params):
            own = nnx.merge(graphdef, params, rest, copy=True)
            return (fn(own) ** 2).sum(), nnx.split(own, nnx.Param, ...)[2]

        (value, after), grads = jax.value_and_grad(loss, has_aux=True)(params)
        nnx.update(module, after)
        return value, jax.tree.leaves(grads)

    with nnx.set_graph_mode(graph), nnx.set_graph_updates(graph):
        block, plain = make(execution=execution), make().branch
        step = nnx.jit(lambda block, gate: differentiate(block, lambda own: own(X, gate=gate)))
        loss, grads = step(block, False)
        assert_close((loss, state_of(block.branch)), ((X**2).sum(), state_of(plain)))
        assert not any(leaf.any() for leaf in grads)
        got, want = step(block, True), differentiate(plain, lambda own: X + own(X) / 0.7)
        assert_close((got, state_of(block.branch)), (want, state_of(plain)), 1e-3)


def test_blocks_and_calls_draw_independent_gates():
    rngs, x = nnx.Rngs(0), jnp.zeros(2000)
    first, second = (ours.Residual(jnp.ones_like, rate=0.3, mode="row", rngs=rngs) for _ in "ab")
    gates = (
        np.array([first(x), first(x), second(x), ours.DropPath(0.3, mode="row", rngs=rngs)(x + 1)])
        > 0
    )
    np.testing.assert_allclose(np.corrcoef(gates), np.eye(4), atol=0.08)
    np.testing.assert_allclose(gates.mean(1), 0.7, atol=0.04)


def test_train_eval_and_view():
    block = make(rate=1.0, scaling="none")
    view = nnx.view(block, deterministic=True, use_running_average=True)
    assert_close([block(X), view(X)], [X, X + block.branch.linear(X)], 1e-4)
    block.eval()
    assert_close(jax.jit(lambda x: block(x))(X), view(X))
    block.train()
    assert_close(block(X), X)


def test_call_time_rate_compiles_once():
    chex.clear_trace_counter()
    rngs = nnx.Rngs(0)
    modules = [
        ours.LayerDrop(lambda x: x + 1, rate=0.5, mode="subset", rngs=rngs),
        ours.DropPath(0.5, mode="batch", rngs=rngs),
        ours.Dropout(0.5, rngs=rngs),
    ]
    run = nnx.jit(
        chex.assert_max_traces(lambda modules, rate: [m(X, rate=rate) for m in modules], n=1)
    )
    assert_close([run(modules, 0.0), run(modules, 1.0)], [[X + 1, X, X], [X, 0 * X, 0 * X]])


def test_arguments_reach_the_branch():
    def branch(x, side, *, factor, deterministic, rngs):
        return nnx.Dropout(1e-9)(side * factor, deterministic=deterministic, rngs=rngs)

    block = ours.Residual(branch, rate=0.5, mode="row", execution="skip", in_axes=(0,))
    rngs, gate = nnx.Rngs(0), jnp.arange(8) < 3
    assert_close(block(X, 2 * X, factor=3, gate=gate, rngs=rngs), X + 12 * X * gate[:, None])
    assert rngs.default.count[...] == 1


def test_a_stateful_shortcut_updates_when_the_branch_is_dropped():
    block = make(shortcut=ours.BatchNorm(4, momentum=0, rngs=nnx.Rngs(0)))
    nnx.jit(lambda block, gate: block(X, gate=gate))(block, False)
    assert_close(block.shortcut.mean[...], X.mean(0))


def test_built_under_vmap_and_run_under_scan():
    @nnx.vmap
    def build(key, rate):
        return ours.Residual(jnp.ones_like, rate=rate, mode="batch", rngs=nnx.Rngs(key))

    stack = build(jax.random.split(KEY, 3), jnp.array([0.0, 1.0, 0.0]))
    run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    assert_close(run(X, stack), X + 2)


@pytest.mark.parametrize("graph", [True, False])
def test_in_place_keeps_paths(graph):
    with nnx.set_graph_mode(graph):
        module, plain = Branch(nnx.Rngs(0)), Branch(nnx.Rngs(0))
        y = ours.residual(
            KEY, Branch.__call__, module, X, rate=0.0, mode="batch", deterministic=False
        )
        assert_close((y, state_of(module)), (X + plain(X), state_of(plain)))


@pytest.mark.parametrize("execution", ["skip", "mask"])
def test_a_closed_over_module_is_refused(execution):
    branch, options = Branch(nnx.Rngs(0)), {"rate": 0.3, "mode": "batch", "execution": execution}
    before = state_of(branch)
    with pytest.raises(ValueError, match=r"closes over.*Residual"):
        jaxreg.residual(KEY, branch, X, deterministic=False, **options)
    assert_close(state_of(branch), before)


class Sowing(nnx.Module):
    def __call__(self, x):
        self.sow(nnx.Intermediate, "total", x.sum())
        return x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("gate", [False, True])
def test_sown_values_are_zero_when_dropped(gate):
    block = ours.Residual(Sowing(), rate=0.3, mode="batch")
    _, captured = nnx.jit(nnx.capture(lambda block, gate: block(X, gate=gate), nnx.Intermediate))(
        block, gate
    )
    assert_close(jax.tree.leaves(captured), [gate * X.sum()])
    nnx.jit(lambda block, gate: block(X, gate=gate))(block, gate)
    assert_close(block.branch.total.get_value(), (gate * X.sum(),))


def test_attention_skips_rows_with_a_keyword_mask():
    x, mask, gate = normal(8, 3, 4), normal(8, 1, 3, 3) > -0.5, np.arange(8) % 3 == 0
    attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))
    options = {"rate": 0.6, "mode": "subset", "in_axes": {"mask": 0}}

    @nnx.jit
    def both_ways(block):
        got = [block(x, gate=gate, **kwargs) for kwargs in ({"mask": mask}, {})]
        return got, [x + gate[:, None, None] * block.branch(x, mask=m) / 0.4 for m in (mask, None)]

    assert_close(*both_ways(ours.Residual(attention, **options)))
    with pytest.raises(ValueError, match=r"in_axes names 'masks'.*'mask'"):
        ours.Residual(attention, **options | {"in_axes": {"masks": 0}})(x, gate=gate)


def test_modules_take_pytrees_and_aux_axes():
    x, gate = {"a": X, "b": X[:, 0]}, np.arange(8) < 3
    options = {"rate": 0.6, "mode": "subset", "has_aux": True, "aux_axes": {"norm": 0}}
    options["in_axes"] = {0: 0, "second": 0}

    def branch(x, first, *, second):
        return jax.tree.map(jnp.ones_like, x), {"norm": first * second}

    modules = [ours.Residual(branch, **options), ours.LayerDrop(branch, **options)]
    assert len({nnx.graphdef(module) for module in modules}) == 2
    got = nnx.jit(lambda modules: [m(x, x["b"], second=x["b"], gate=gate) for m in modules])(
        modules
    )
    got.append(ours.DropPath(0.6, mode="row")(x, gate=gate))
    wants = [X + gate[:, None] / 0.4, np.where(gate[:, None], 1, X), X * gate[:, None] / 0.4]
    summed, replaced, alone = ({"a": want, "b": want[:, 0]} for want in wants)
    aux = {"norm": gate * X[:, 0] ** 2}
    assert_close(got, [(summed, aux), (replaced, aux), alone])


def test_in_place_layer_drop():
    module, plain = Branch(nnx.Rngs(0)), Branch(nnx.Rngs(0))
    options = {"rate": 0.3, "mode": "batch", "deterministic": False}
    run = nnx.jit(lambda m, gate: layer_drop(None, Branch.__call__, m, X, gate=gate, **options))
    assert_close((run(module, False), state_of(module)), (X, state_of(plain)))
    assert_close((run(module, True), state_of(module)), (plain(X), state_of(plain)), 1e-4)


def test_errors_say_what_to_do():
    with pytest.raises(ValueError, match=r"rngs=nnx.Rngs\(dropout=0\)"):
        make(rngs=None)(X)
    with pytest.raises(ValueError, match="no 'dropout' stream"):
        make(rngs=nnx.Rngs(params=0))
    with pytest.raises(TypeError, match="deterministic is traced"):
        nnx.jit(lambda block, flag: block(X, deterministic=flag))(make(), True)
    with pytest.raises(ValueError, match="rate=2"):
        make(rate=2)


def test_a_key_that_all_layers_share_is_not_their_gates():
    class Noisy(nnx.Module):
        def __call__(self, x, *, rngs):
            return x + jax.random.uniform(rngs)

    source = nnx.Rngs(0)
    layers = nnx.List(
        ours.LayerDrop(Noisy(), rate=0.4, mode="batch", rngs=source) for _ in range(6)
    )

    @nnx.jit
    def kept(layers, key):
        return sum(layer(0.0, rngs=key) for layer in layers) / jax.random.uniform(key)

    counts = np.array([kept(layers, KEY) for _ in range(40)])
    assert_close(counts, counts.round(), 1e-4)  # Each kept layer got the key itself.
    assert len(set(counts.round())) > 3 and abs(counts.mean() - 3.6) < 0.6


def test_a_flag_that_the_model_sets_and_a_variable_that_it_pops_reach_the_module():
    class Model(Branch):
        def __call__(self, x):
            self.is_ready, self.prefix, self.last = True, None, x.mean()
            self.total += x.sum()
            return x + super().__call__(x), nnx.pop(self, nnx.Intermediate)["old"][...]

    model = Model(nnx.Rngs(0))
    model.is_ready, model.old = False, nnx.Intermediate(jnp.ones(()))
    model.prefix, model.last = nnx.data(X), nnx.data(None)
    model.total = nnx.data(0.0)
    options = {"rate": 0.5, "mode": "subset", "deterministic": False}
    assert ours.gate_residuals(KEY, Model.__call__, model, X, **options)[1] == 1
    assert model.is_ready and model.prefix is None and not hasattr(model, "old")
    assert_close(jax.jit(lambda own: (own.last, own.total))(model), (X.mean(), X.sum()))


def test_an_array_in_a_new_attribute_is_never_lost_in_silence():
    class Model(Branch):
        def __call__(self, x):
            self.loss = x.sum()
            return x + super().__call__(x)

    model, options = Model(nnx.Rngs(0)), {"rate": 0.5, "mode": "batch", "deterministic": False}
    with pytest.raises(ValueError, match=r"attribute 'loss' of Model.* nnx.Variable"):
        ours.gate_residuals(KEY, Model.__call__, model, X, **options)
