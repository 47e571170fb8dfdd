import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType

from jaxreg.nnx import DropPath, with_rate
from jaxreg.training import from_linen, from_nnx, init_state, make_train_step, train
from tests.helpers import KEY, assert_close

SGD, BATCH = optax.sgd(1.0), np.ones((8, 1), np.float32)


@pytest.mark.parametrize("sharded", [False, True])
def test_the_loss_gets_the_number_that_optax_schedules_get(sharded):
    traces = []

    def loss_fn(w, model_state, key, batch, step):
        traces.append(step)
        return w * 10.0**step * batch.mean(), (model_state, {})

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,)) if sharded else None
    step = make_train_step(loss_fn, SGD, mesh, accumulate=2 if sharded else 1)
    assert_close(train(step, init_state(KEY, 0.0, SGD), [BATCH] * 3).params, -111)
    assert len(traces) == 1


def test_a_scheduled_rate_resumes_exactly_from_the_state_that_a_hook_kept():
    def objective(model, batch, *, step):
        y = with_rate(model, optax.linear_schedule(1.0, 0.0, 4)(step))(batch)
        return y.mean(), {"kept": (y != 0).mean()}

    rngs, kept, states = nnx.Rngs(0), [], {}
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=rngs), DropPath(0.5, mode="subset", rngs=rngs))
    loss_fn, params, model_state = from_nnx(model, objective)
    step, start = make_train_step(loss_fn, SGD), init_state(KEY, params, SGD, model_state)
    hooks = {"on_step": lambda _, m: kept.append(m["kept"]), "on_state": states.__setitem__}
    end = train(step, start, [BATCH] * 5, **hooks)
    assert kept == [0, 0.25, 0.5, 0.75, 1]
    assert_close(train(step, states[2], [BATCH] * 3).params, end.params, 0)


def test_only_a_required_step_is_filled():
    def objective(model, batch, step):
        return 0.0, {"step": step}

    def seen(objective):
        loss_fn, params, model_state = from_linen(linen.Dense(1), {"params": {}}, objective)
        state = init_state(KEY, params, SGD, model_state)._replace(step=jnp.int32(7))
        return make_train_step(loss_fn, SGD)(state, BATCH)[1]["step"]

    assert seen(objective) == 7 and seen(functools.partial(objective, step=3)) == 3
