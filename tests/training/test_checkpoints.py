import json
import warnings
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreg.training import Checkpoints, init_state
from jaxreg.training._orbax import Store
from tests.helpers import ROOT, finish, needs_four_devices, normal, start
from tests.training.addresses import free_address


def make(seed, step=0, size=8):
    params = {"w": normal(size, 2, seed=seed), "half": normal(3, seed=seed, dtype=jnp.bfloat16)}
    state = init_state(
        jax.random.key(seed), params, optax.adam(0.1), {"mean": normal(2, seed=seed)}
    )
    return state._replace(step=jnp.int32(step))


def raw(state):
    return jax.device_get(state._replace(key=jax.random.key_data(state.key)))


def test_round_trip_keeps_the_newest(tmp_path):
    with Checkpoints(tmp_path) as checkpoints:
        assert checkpoints.restore("fresh") == ("fresh", None)
        for step in (1, 2, 3):
            checkpoints.save(make(step, step), {"note": step})
        with pytest.raises(FloatingPointError, match="step 4"):
            checkpoints.save(make(4, 4)._replace(params={"w": jnp.array(jnp.nan)}))
    with Checkpoints(tmp_path, read_only=True) as checkpoints:
        for like in (make(0), jax.eval_shape(lambda: make(0))):
            state, info = checkpoints.restore(like)
            chex.assert_trees_all_equal(raw(state), raw(make(3, 3)), strict=True)
            assert info == {"note": 3}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]


@needs_four_devices
def test_restores_on_another_number_of_devices(tmp_path):
    def on(count, state):
        sharding = NamedSharding(
            jax.make_mesh((count,), ("x",), devices=jax.devices()[:count]), P("x")
        )
        return state._replace(
            params=state.params | {"w": jax.device_put(state.params["w"], sharding)}
        )

    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(on(4, make(1)))
        for like, count in ((on(2, make(0)), 2), (make(0), 1)):
            state = checkpoints.restore(like)[0]
            assert len(state.params["w"].devices()) == count
            chex.assert_trees_all_equal(raw(state), raw(make(1)))


def test_another_model_and_a_newer_format_are_refused(tmp_path):
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(make(0))
        for like in (make(0, size=4), make(0)._replace(model_state=None)):
            with pytest.raises(ValueError, match="another model"):
                checkpoints.restore(like)
        (tmp_path / "0/info/metadata").write_text(json.dumps({"format": 99}))
        with pytest.raises(ValueError, match="format 99"):
            checkpoints.restore(make(0))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(("seed", "step", "size"), [(0, 3, 8), (1, 3, 8), (1, 200, 8), (0, 200, 4)])
def test_a_new_run_cannot_write_among_the_steps_of_another(tmp_path, seed, step, size):
    with Checkpoints(tmp_path, keep=1) as first:
        first.save(make(0, 100))
    with Checkpoints(tmp_path, keep=1) as second:
        with pytest.raises(OSError, match=f"save step {step} .* step 100.* a new folder"):
            second.save(make(seed, step, size))
        assert names(tmp_path) == ["100"]
        second.save(make(0, 101))  # The first run may go on.
    assert names(tmp_path) == ["101"]


def test_going_back_on_purpose_loses_nothing(tmp_path):
    with Checkpoints(tmp_path) as checkpoints:
        for step in (100, 200):
            checkpoints.save(make(0, step), "first try")
        with pytest.raises(OSError, match="Step 200 already exists"):
            checkpoints.save(make(0, 200))
        with pytest.raises(OSError, match=r"has step 200.*rewind\(150\)"):
            checkpoints.save(make(0, 150))
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.rewind(100)
        assert checkpoints.restore(make(2))[0].step == 100
        for step in (150, 200):
            checkpoints.save(make(1, step), "second try")  # With a new key, to escape a spike.
        chex.assert_trees_all_equal(raw(checkpoints.restore(make(2))[0]), raw(make(1, 200)))
        checkpoints.rewind(150)
    assert names(tmp_path) == ["150", "200.rewound", "200.rewound-2"]
    (tmp_path / "200.rewound").rename(tmp_path / "200")
    with Checkpoints(tmp_path, read_only=True) as checkpoints:
        assert checkpoints.restore(make(2))[1] == "first try"
        with pytest.raises(OSError, match="read_only"):
            checkpoints.rewind(0)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with Checkpoints("~/ck") as checkpoints:
        checkpoints.save(make(0, 1))
    assert names(tmp_path) == ["home"] and names(tmp_path / "home/ck") == ["1"]


def test_keep_is_a_count_or_none(tmp_path):
    with pytest.raises(ValueError, match="keep=0"):
        Checkpoints(tmp_path, keep=0)
    (tmp_path / "7.orbax-checkpoint-tmp").mkdir()
    checkpoints = Checkpoints(tmp_path, keep=None)
    for step in range(3):
        checkpoints.save(make(0, step))
    checkpoints.close()
    assert names(tmp_path) == ["0", "1", "2"]


def test_a_reader_follows_the_writer_and_changes_nothing(tmp_path, monkeypatch):
    reader = Checkpoints(tmp_path / "new", read_only=True)
    assert reader.latest_step is None and not names(tmp_path)
    with reader, Checkpoints(tmp_path / "new", keep=1) as writer:
        for step in (1, 2):
            writer.save(make(step, step))
            assert reader.latest_step == reader.restore(make(0))[0].step == step
        with pytest.raises(OSError, match="read_only"):
            reader.save(make(0, 9))

        def overtaken(*args):
            monkeypatch.undo()
            writer.save(make(3, 3))
            return Store.read(*args)

        monkeypatch.setattr(Store, "read", overtaken)
        with warnings.catch_warnings(action="error", category=UserWarning):
            chex.assert_trees_all_equal(raw(reader.restore(make(0))[0]), raw(make(3, 3)))
    assert names(tmp_path / "new") == ["3"]


def test_restores_the_dtypes_of_like(tmp_path):
    def having(**values):
        return make(0)._replace(model_state={k: jnp.asarray(v) for k, v in values.items()})

    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(having(a=jnp.float32(1e6), b=jnp.int32(300)))
        like = having(a=jnp.bfloat16(0), b=jnp.int16(0))
        for each in (like, jax.eval_shape(lambda: like)):
            want = having(a=jnp.bfloat16(1e6), b=jnp.int16(300))
            chex.assert_trees_all_equal(raw(checkpoints.restore(each)[0]), raw(want), strict=True)
        for a, b, cause in (("float16", "int32", "float16"), ("float32", "int8", "int8")):
            with pytest.raises(ValueError, match=f"{cause} cannot hold"):
                checkpoints.restore(having(a=jnp.zeros((), a), b=jnp.zeros((), b)))


@needs_four_devices
def test_restores_the_placement_of_like(tmp_path):
    device = jax.devices()[2]
    pinned = jax.device_put(make(0), device)
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), pinned
    )
    with jax.default_device(device):
        free = make(0)
    with Checkpoints(tmp_path) as checkpoints:
        apart = {
            k: jax.device_put(v, d)
            for (k, v), d in zip(make(1).params.items(), jax.devices(), strict=False)
        }
        checkpoints.save(make(1)._replace(params=apart))
        for like in (pinned, abstract, free):
            state = checkpoints.restore(like)[0]
            assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(state))
            assert state.params["w"].committed == (like is not free)


def test_empty_arrays_and_odd_leaves(tmp_path):
    def odd(seed):
        state = {"none": jnp.zeros((0, 3), jnp.int8), "a/~/b": normal(2, seed=seed), "n": seed}
        return make(seed)._replace(model_state=state)

    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(odd(1))
        state = checkpoints.restore(odd(0))[0]
        chex.assert_trees_all_equal(raw(state), raw(odd(1)))
        assert state.model_state["none"].dtype == jnp.int8
        like = odd(0)._replace(model_state=odd(0).model_state | {"none": jnp.zeros((0, 4))})
        with pytest.raises(ValueError, match=r"none has shape \(0, 3\)"):
            checkpoints.restore(like)
        with pytest.raises(ValueError, match=r"the path model_state\.a\.b"):
            checkpoints.save(make(0, 1)._replace(model_state={"a.b": 1, "a": {"b": 2}}))
        with pytest.raises(TypeError, match="JSON"):
            checkpoints.save(make(0, 1), {1, 2})
    assert names(tmp_path) == ["0"]


def test_a_url_that_pathlib_has_mangled_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="URL"):
        Checkpoints(Path("scheme://bucket/run"))
    assert not names(tmp_path)


def test_format_2_opens_whole():
    """The fixture must never be made again: see its README."""
    want = {"w": jnp.arange(6.0).reshape(2, 3), "half": jnp.ones(2, jnp.bfloat16)}
    want = init_state(jax.random.key(7), want, optax.sgd(0.1, 0.9), {"none": jnp.zeros((0, 3))})
    with Checkpoints(ROOT / "tests/fixtures/checkpoints-format-2", read_only=True) as checkpoints:
        state, info = checkpoints.restore(jax.eval_shape(lambda: want))
    chex.assert_trees_all_equal(raw(state), raw(want._replace(step=jnp.int32(5))), strict=True)
    assert info == {"note": "format 2"}


TWO_PROCESSES = """
import sys, jax, optax, pytest
from pathlib import Path
from jaxreg.training import Checkpoints, init_state

address, rank, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate")
make = lambda w: init_state(jax.random.key(0), {"w": w}, optax.adam(0.1))
with Checkpoints(folder) as checkpoints:
    checkpoints.save(make(3.0), "first")
    checkpoints.save(make(4.0)._replace(step=1))
    with pytest.raises(OSError, match="already exists"):
        checkpoints.save(make(3.0))
    if rank == 0:
        (folder / "1/info/metadata").write_text("")
    with pytest.warns(UserWarning, match="Step 1 .* damaged"):
        state, info = checkpoints.restore(make(0.0))
with Checkpoints(folder) as checkpoints:
    with pytest.raises(OSError, match="another run"):
        checkpoints.save(state._replace(step=2, key=jax.random.key(1)))
    checkpoints.save(state._replace(step=2))
    checkpoints.rewind(0)
print("restored", state.params["w"], info)
"""


def test_two_processes_save_a_fresh_state_and_agree_on_damage(tmp_path):
    address = free_address()
    processes = [start("-c", TWO_PROCESSES, address, rank, tmp_path) for rank in range(2)]
    try:
        assert all("restored 3.0 first" in finish(process) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert names(tmp_path) == ["0", "1.damaged", "2.rewound"]
