import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors

import jaxreg
import jaxreg.linen as ours
from jaxreg.linen._in_place import layer_drop
from tests.helpers import KEY, assert_close, normal

X = normal(8, 4) + 1
RNGS = {"dropout": jax.random.key(1)}
TRAIN = {"rate": 0.3, "mode": "batch", "deterministic": False}


def compact(body):
    return type("Model", (nn.Module,), {"__call__": nn.compact(body)})()


class Branch(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic=False):
        x = ours.BatchNorm(deterministic, momentum=0.5)(nn.Dense(4)(x))
        self.sow("intermediates", "total", x[0, 0])
        return nn.Dropout(0.3)(x, deterministic)


class Plain(nn.Module):
    def setup(self):
        self.branch = Branch()

    def __call__(self, x, gate):
        return x + self.branch(x) / 0.7


class InPlace(Plain):
    execution: str = "skip"

    def __call__(self, x, gate):
        return ours.residual(
            None, lambda m, x: m.branch(x), self, x, gate=gate, execution=self.execution, **TRAIN
        )


class OnSubmodule(InPlace):
    def __call__(self, x, gate):
        return ours.residual(
            None, Branch.__call__, self.branch, x, gate=gate, execution=self.execution, **TRAIN
        )


class Compact(nn.Module):
    execution: str

    @nn.compact
    def __call__(self, x, gate):
        return ours.residual(
            None,
            lambda m, x: Branch(name="branch")(x),
            self,
            x,
            gate=gate,
            execution=self.execution,
            **TRAIN,
        )


class Wrapped(nn.Module):
    execution: str

    @nn.compact
    def __call__(self, x, gate):
        return ours.Residual(Branch(name="branch"), execution=self.execution, **TRAIN)(x, gate=gate)


@pytest.mark.parametrize("execution", ["skip", "mask"])
@pytest.mark.parametrize("style", [InPlace, OnSubmodule, Compact, Wrapped])
def test_variables_masks_and_gradients_are_those_of_the_plain_model(style, execution):
    model, variables = style(execution), Plain().init({"params": KEY, **RNGS}, X, True)
    assert_close(jax.jit(model.init)({"params": KEY, **RNGS}, X, False), variables)

    def run(model, gate):
        def loss(params):
            mutable = ["batch_stats", "intermediates"]
            y, state = model.apply(
                variables | {"params": params}, X, gate, rngs=RNGS, mutable=mutable
            )
            return (y**2).sum(), state

        return jax.value_and_grad(loss, has_aux=True)(variables["params"])

    step, want = jax.jit(lambda gate: run(model, gate)), run(Plain(), True)
    assert_close(step(True), want, 1e-3)
    (_, state), grads = jax.tree.map(jnp.zeros_like, want)
    assert_close(
        step(False), (((X**2).sum(), state | {"batch_stats": variables["batch_stats"]}), grads)
    )


def test_row_skip_under_scan_and_remat_equals_mask():
    class Layer(nn.Module):
        execution: str

        @nn.compact
        def __call__(self, x, rate):
            def branch(module, x):
                return nn.Dense(4)(x) * jax.random.uniform(module.make_rng("dropout"))

            options = {"mode": "row", "deterministic": False, "execution": self.execution}
            for _ in range(2):
                x = ours.residual(self.make_rng("dropout"), branch, self, x, rate=rate, **options)
            return ours.Residual(nn.Dense(4), rate=0.5, **options)(x, rate=rate), None

    stack = nn.scan(
        nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True, "dropout": True}
    )
    rates = jnp.array([0.2, 0.6])
    variables = stack("skip").init(KEY, X, rates)
    skip, mask = (
        jax.jit(jax.value_and_grad(lambda v, e=e: stack(e).apply(v, X, rates, rngs=RNGS)[0].sum()))(
            variables
        )
        for e in ("skip", "mask")
    )
    assert set(variables["params"]) == {"Dense_0", "Dense_1", "Dense_2"}
    assert_close(skip, mask, 1e-4)


def test_residual_as_the_top_module_with_a_projection():
    model = ours.Residual(nn.Dense(3), shortcut=nn.Dense(3), rate=1.0, mode="batch")
    variables = model.init(KEY, X, deterministic=False)
    branch, shortcut = (
        nn.Dense(3).apply({"params": variables["params"][n]}, X) for n in ("branch", "shortcut")
    )
    assert abs(branch).max() > 0
    assert_close(model.apply(variables, X, deterministic=False, rngs=RNGS), shortcut)
    assert_close(model.apply(variables, X, deterministic=True), shortcut + branch)


def test_deterministic_reaches_the_branch():
    model = ours.LayerDrop(Branch(), rate=0.3, mode="row")
    variables = model.init(KEY, X, deterministic=True)
    own = {name: tree["layer"] for name, tree in variables.items()}
    assert_close(model.apply(variables, X, deterministic=True), Branch().apply(own, X, True))


def test_call_time_rate_and_gate():
    chex.clear_trace_counter()
    modules = [
        ours.LayerDrop(lambda x: x + 1, rate=0.5, mode="row"),
        ours.DropPath(0.5, mode="row"),
        ours.Dropout(0.5),
    ]

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(rate):
        return [m.apply({}, X, deterministic=False, rate=rate, rngs=RNGS) for m in modules]

    assert_close([run(0.0), run(1.0)], [[X + 1, X, X], [X, 0 * X, 0 * X]])
    gate = jnp.arange(8) < 3
    assert_close(modules[1].apply({}, X, False, gate=gate), 2 * X * gate[:, None])


@pytest.mark.parametrize("execution", ["skip", "mask"])
def test_a_closed_over_module_is_refused(execution):
    variables = Plain().init(KEY, X, True)
    options = {"execution": execution, **TRAIN}

    def functional(self, x):
        return jaxreg.residual(KEY, Branch(name="branch"), x, **options)

    def ignoring_the_argument(self, x):
        branch = Branch(name="branch")
        return ours.residual(KEY, lambda _, x: branch(x), self, x, **options)

    for body in (functional, ignoring_the_argument):
        with pytest.raises(ValueError, match="closes over"):
            compact(body).apply(variables, X, rngs=RNGS, mutable=["batch_stats"])
    with pytest.raises(ValueError, match="closes over"):
        compact(functional).init(KEY, X)


def test_attention_skips_rows_with_a_keyword_mask():
    x, mask, gate = normal(8, 3, 4), normal(8, 1, 3, 3) > -0.5, np.arange(8) % 3 == 0
    attention = nn.MultiHeadAttention(2)
    model = ours.Residual(attention, rate=0.6, mode="subset", in_axes={"mask": 0})

    @jax.jit
    def both_ways():
        variables = model.init(KEY, x, mask=mask, deterministic=True)
        y = attention.apply({"params": variables["params"]["branch"]}, x, mask=mask)
        got = model.apply(variables, x, mask=mask, deterministic=False, gate=gate)
        return got, x + gate[:, None, None] * y / 0.4

    assert_close(*both_ways())


def test_pytrees_and_dicts_of_axes():
    def layer(x, factor, *, side):
        return (x[0] + factor * side["rows"] * side["shared"], None), {"first": x[1][:, 0]}

    axes = {"in_axes": {0: 0, "side": {"rows": 0, "shared": None}}, "aux_axes": {"first": 0}}
    model, gate = (
        ours.LayerDrop(layer, rate=0.6, mode="subset", has_aux=True, **axes),
        np.arange(8) < 3,
    )
    side = {"rows": X, "shared": X[0]}
    got = jax.jit(lambda: model.apply({}, (X, X), X, deterministic=False, gate=gate, side=side))()
    assert_close(got, ((X + gate[:, None] * X * X * X[0], X), {"first": gate * X[:, 0]}))


def test_a_module_may_be_passed_to_the_branch():
    def body(self, x):
        head = nn.Dense(4)
        y = head(x)
        block = ours.Residual(lambda x, head: head(x), **TRAIN)
        return block(x, head=head, gate=True), x + y / 0.7

    model = compact(body)
    assert_close(*model.apply({"params": {"Dense_0": nn.Dense(4).init(KEY, X)["params"]}}, X))


def test_a_call_time_key_needs_no_stream():
    options = {"rate": 0.3, "mode": "row", "deterministic": False}
    gate = jaxreg.sample_gate(KEY, 8, rate=0.3, mode="row")[:, None]
    modules = [
        ours.Residual(lambda x: x, **options),
        ours.LayerDrop(lambda x: 2 * x, **options),
        ours.DropPath(**options),
    ]
    got = [module.apply({}, X, gate_key=KEY) for module in modules]
    assert_close(got, [X + gate * X / 0.7, X + gate * X, gate * X / 0.7])


def test_in_place_layer_drop():
    def body(self, x, gate):
        return layer_drop(None, Branch.__call__, Branch(name="branch"), x, gate=gate, **TRAIN)

    plain = compact(lambda self, x: Branch(name="branch")(x))
    variables, options = plain.init(KEY, X), {"rngs": RNGS, "mutable": "batch_stats"}
    assert_close(compact(body).init(KEY, X, False), variables)
    run = jax.jit(lambda gate: compact(body).apply(variables, X, gate, **options))
    assert_close(run(False), (X, {"batch_stats": variables["batch_stats"]}))
    assert_close(run(True), plain.apply(variables, X, **options), 1e-4)


def test_errors_say_what_to_do():
    model = ours.Residual(jnp.sin, rate=0.3, mode="batch")
    with pytest.raises(errors.InvalidRngError, match="dropout"):
        model.apply({}, X, deterministic=False)
    with pytest.raises(ValueError, match="deterministic"):
        model.apply({}, X)
    with pytest.raises(TypeError, match="deterministic is traced"):
        jax.jit(lambda flag: model.apply({}, X, deterministic=flag))(True)
    with pytest.raises(TypeError, match="bound Linen module"):
        ours.residual(KEY, Branch.__call__, Branch(), X, **TRAIN)
