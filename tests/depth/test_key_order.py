"""Code that loops over a dict sees it in the order that it would have with no gate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.helpers import KEY, assert_close, normal

A, W = normal(4, 3), normal(6, 3)
KEPT = np.array([True, False, True, False])


def features(a):
    return {"text": a, "image": jnp.cos(a)}


def project(parts):
    return jnp.tanh(jnp.concatenate(list(parts.values()), -1) @ W)


@pytest.mark.parametrize("mode", ["batch", "row", "subset"])
def test_a_branch_sees_its_stream_its_arguments_and_its_state_in_order(mode):
    def branch(state, x, more):
        y = project(x) + project(more)
        return ({"text": y, "image": y * next(iter(state.values()))}, features(y)), state

    @jax.jit
    def run(a, gate):
        state = {"scale": jnp.float32(2), "count": jnp.float32(5)}
        options = {"rate": 0.5, "mode": mode, "scaling": "none", "deterministic": False}
        options |= {"has_aux": True, "in_axes": (0,), "aux_axes": 0, "gate": gate}
        (y, aux), new = jaxreg.residual_with_state(
            None, branch, state, features(a), features(-a), **options
        )
        assert (list(y), list(aux), list(new)) == (["text", "image"],) * 2 + (list(state),)
        return y

    gate = np.array(True) if mode == "batch" else KEPT
    y = gate[..., None] * (project(features(A)) + project(features(-A)))
    assert_close(run(A, gate), {"text": A + y, "image": jnp.cos(A) + 2 * y})


@pytest.mark.parametrize("mode", ["batch", "subset", "fixed-depth"])
def test_each_layer_of_a_stack_sees_the_stream_in_order(mode):
    def layer(p, x, scale):
        return {"text": x["text"] + scale * p * project(x), "image": x["image"]}

    @jax.jit
    def run(a):
        options = {"rates": 0.0, "mode": mode, "deterministic": False}
        return project(jaxreg.scan_layers(KEY, layer, jnp.ones(2), features(a), **options))

    assert_close(run(A), project(layer(1, layer(1, features(A), 1), 1)))


@pytest.mark.parametrize("mode", ["batch", "subset"])
def test_a_model_sees_and_returns_its_dicts_in_order(mode):
    def model(x, state, rows=slice(None)):
        h, first = project(x) * next(iter(state.values())), next(iter(x.values()))
        y = jax.nn.standardize(project({"h": h[rows], "x": first[rows]}), 0)
        return features(h + y if isinstance(rows, slice) else h.at[rows].add(y)), state

    state = {"scale": jnp.float32(2), "count": jnp.float32(5)}
    gates = [True] if mode == "batch" else [KEPT]
    options = {"rate": 0.5, "mode": mode, "scaling": "none", "deterministic": False}
    y, new = jaxreg.gate_residuals(None, model, features(A), state=state, gates=gates, **options)
    want, _ = model(features(A), state, np.arange(4)[KEPT | (mode == "batch")])
    assert_close(project(y), project(want), 1e-4)
    assert list(new) == list(state)


def test_a_pruned_model_runs_its_layers_in_order():
    def model(params, x, skipped=None):
        h = project(x)
        for name, w in params.items():
            h = h if name == skipped else h + jnp.tanh(h @ w)
        return features(h)

    params = dict(zip(["down", "mid", "bottom"], normal(3, 3, 3), strict=True))
    pruned, small = jaxreg.prune_residuals(model, params, features(A), keep=[True, False, True])
    assert small["mid"] is None
    assert_close(project(pruned(small, features(A))), project(model(params, features(A), "mid")))
