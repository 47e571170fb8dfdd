"""What each target gets at lowering, and that transformations see only the formulas."""

import re
from importlib.machinery import ModuleSpec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import Offloadable
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreg
from jaxreg._cpu import call_rewritten, library
from tests.helpers import (
    KEY,
    assert_close,
    finish,
    instruction_sets,
    kernel_calls,
    lowered_on,
    needs_four_devices,
    needs_kernels,
    normal,
    start,
)

X, WEIGHTS = normal(8, 4, 4, 8), (normal(3, 3, 8, 8) / 8, normal(8, 8) / 3, normal(8))
POLICIES = jax.checkpoint_policies
ALL_KERNELS = {"conv", "conv_weight_grad", "norm", "norm_grad", "dropout"}


def branch(x, kernel, matrix, scale):
    x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    x = jax.nn.relu(jaxreg.group_norm(x, scale, scale, num_groups=2))
    x = jaxreg.dropout(KEY, x, rate=0.2, deterministic=False, axis_name=())
    return jaxreg.layer_norm(x @ matrix, scale)


def gated(weights, x):
    return jnp.sin(jaxreg.gated_residual(True, branch, x, *weights, rate=0.0, remat=False)).mean()


def plain(weights, x):
    return jnp.sin(x + branch(x, *weights)).mean()


def exported(fn, platform):
    return jax.export.export(jax.jit(lambda *a: fn(*a)), platforms=[platform])(WEIGHTS, X)


def count(operation, text):
    return len(re.findall(rf"stablehlo\.{operation}\b", text))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "policy", [POLICIES.dots_saveable, POLICIES.nothing_saveable, POLICIES.everything_saveable]
)
def test_a_users_policy_treats_a_branch_as_plain_jax(platform, policy):
    ours, theirs = (
        exported(
            jax.value_and_grad(jax.checkpoint(fn, policy=policy), (0, 1)), platform
        ).mlir_module()
        for fn in (gated, plain)
    )
    for operation in ("convolution", "dot_general", "transpose"):
        assert count(operation, ours) == count(operation, theirs), operation
    assert count("convolution", ours) == (4 if policy is POLICIES.nothing_saveable else 3)


@pytest.mark.parametrize("mode", ["batch", "fixed-depth"])
def test_a_stack_on_an_accelerator_follows_the_users_policy(mode):
    def loss(weights, x):
        stacked = jax.tree.map(lambda w: jnp.stack([w] * 4), weights)
        options = {"rates": 0.25, "mode": mode, "deterministic": False, "remat": False}
        return jaxreg.scan_layers(
            KEY, lambda w, x, scale: x + scale * branch(x, *w), stacked, x, **options
        ).sum()

    for policy, expected in ((POLICIES.dots_saveable, 3), (POLICIES.nothing_saveable, 4)):
        gradient = jax.value_and_grad(jax.checkpoint(loss, policy=policy), (0, 1))
        assert count("convolution", exported(gradient, "cuda").mlir_module()) == expected


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_draws_layers_with_jaxs_own_random_bits(platform):
    got, want = (
        exported(fn, platform).mlir_module()
        for fn in (
            lambda *_: jaxreg.sample_layers(KEY, [0.3] * 5),
            lambda *_: jax.random.bits(KEY, (6,)),
        )
    )
    assert count("shift_left", got) == count("shift_left", want)


def offload_convolutions(primitive, *_, **__):
    return primitive is lax.conv_general_dilated_p and Offloadable("device", "pinned_host")


@pytest.mark.parametrize(
    "policy",
    [POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"), offload_convolutions],
)
def test_a_policy_can_offload_a_branchs_matmuls_and_convolutions(policy):
    ours, theirs = (
        str(jax.make_jaxpr(jax.grad(jax.checkpoint(fn, policy=policy)))(WEIGHTS, X)).count(
            "device_put"
        )
        for fn in (gated, plain)
    )
    assert ours == theirs > 0


@needs_kernels
def test_dots_saves_a_native_convolution_and_repeats_a_norm():
    fn = jax.value_and_grad(jax.checkpoint(gated, policy=POLICIES.dots_saveable), (0, 1))
    calls = kernel_calls(lowered_on("auto", fn, WEIGHTS, X))
    assert (calls.count("conv"), calls.count("norm")) == (2, 4)  # One conv is the input gradient.


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_jaxs_own_random_bits(platform):
    def flax(weights, x):
        return jnp.where(jax.random.bernoulli(KEY, 0.8, x.shape), x / 0.8, 0)

    def ours(weights, x):
        return jaxreg.dropout(KEY, x, rate=0.2, deterministic=False)

    got, want = (exported(fn, platform).mlir_module() for fn in (ours, flax))
    for operation in ("xor", "custom_call", "bitcast_convert", "ceil"):
        assert count(operation, got) == count(operation, want), operation


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="runs a CPU export")
def test_an_export_for_a_cpu_runs_without_jaxreg():
    program = exported(jax.grad(gated), "cpu")
    assert "@jaxreg_" not in program.mlir_module()
    assert_close(program.call(WEIGHTS, X), jax.grad(plain)(WEIGHTS, X))


def test_an_export_for_any_batch_size():
    shape = jax.export.symbolic_shape("b, 4, 4, 8")
    program = jax.export.export(jax.jit(gated))(WEIGHTS, jax.ShapeDtypeStruct(shape, X.dtype))
    assert_close(program.call(WEIGHTS, X), plain(WEIGHTS, X))


TRANSFORMS = {
    "jvp": lambda fn: lambda w, x: jax.jvp(fn, (w, x), (w, x)),
    "forward over reverse": lambda fn: lambda w, x: jax.jvp(jax.grad(fn), (w, x), (w, x)),
    "reverse over reverse": lambda fn: jax.grad(lambda w, x: (jax.grad(fn, 1)(w, x) ** 2).sum()),
    "linearize": lambda fn: lambda w, x: jax.linearize(fn, w, x)[1](w, x),
    "vmap": lambda fn: lambda w, x: jax.vmap(jax.grad(fn), (None, 0))(w, jnp.stack([x, 2 * x])),
    "jacrev": lambda fn: jax.jacrev(lambda w, x: fn(w, x) * jnp.arange(2.0)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_give_the_formulas_results(name, monkeypatch):
    got = jax.jit(TRANSFORMS[name](gated))(WEIGHTS, X)
    monkeypatch.setattr("jaxreg._norm.formula._is_plain", lambda *_: False)
    monkeypatch.setattr("jaxreg._jax.threefry.applies", lambda *_: False)
    assert_close(got, jax.jit(TRANSFORMS[name](lambda *a: plain(*a)))(WEIGHTS, X))


@needs_four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_split_batch_gets_no_kernel_and_no_new_collective(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    with jax.set_mesh(mesh):
        weights = jax.device_put(WEIGHTS, NamedSharding(mesh, PartitionSpec()))
        x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
        lowered = lowered_on("auto", jax.grad(gated), weights, x)
        got = lowered.compile()(weights, x)
    assert not kernel_calls(lowered)
    assert not re.search("all-gather|all-to-all|collective-permute", lowered.compile().as_text())
    assert_close(got, jax.grad(plain)(WEIGHTS, X))


@needs_kernels
@needs_four_devices
def test_shard_map_runs_the_kernels_on_each_shard():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    specs = {"in_specs": (PartitionSpec(), PartitionSpec("data")), "out_specs": PartitionSpec()}
    loss = jax.shard_map(lambda w, x: lax.pmean(gated(w, x), "data"), mesh=mesh, **specs)
    ours, formulas = (lowered_on(path, jax.grad(loss), WEIGHTS, X) for path in ("auto", "off"))
    assert set(kernel_calls(ours)) == ALL_KERNELS
    assert count("all_reduce", ours.as_text()) == count("all_reduce", formulas.as_text())
    whole = jax.grad(lambda w: sum(plain(w, part) for part in jnp.split(X, 4)) / 4)(WEIGHTS)
    assert_close(ours.compile()(WEIGHTS, X), whole)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU")
def test_the_switch_is_in_the_key_of_jits_cache():
    gradient = jax.jit(jax.grad(gated))
    for path in ("off", "xla", *instruction_sets()):
        with jaxreg.using_cpu_path(path):
            assert jaxreg.cpu_path() == path
            lowered = gradient.lower(WEIGHTS, X)
        assert set(kernel_calls(lowered)) == (set() if path in ("off", "xla") else ALL_KERNELS)
        # JAX's own Threefry is a loop, and its weight gradient has another layout.
        text = lowered.as_text()
        assert bool(count("while", text)) == ("[f, 0, 1, b]" in text) == (path == "off")
    with pytest.raises(ValueError, match="path='fast'"):
        jaxreg.using_cpu_path("fast")


def test_the_environment_sets_the_path(monkeypatch):
    monkeypatch.setenv("JAXREG_CPU", "fast")
    assert "JAXREG_CPU='fast'" in finish(start("-c", "import jaxreg; jaxreg.cpu_path()"), 1)


@pytest.mark.parametrize("is_library", [False, True])
def test_a_library_that_cannot_load_leaves_the_formulas(is_library, tmp_path, monkeypatch, caplog):
    """A file that is no library, and a library without the kernels."""
    (tmp_path / "_native.so").write_text("damaged")
    origin = np._core._multiarray_umath.__file__ if is_library else str(tmp_path / "_native.so")
    with monkeypatch.context() as patch:
        patch.setattr(
            "importlib.util.find_spec", lambda name: ModuleSpec(name, None, origin=origin)
        )
        monkeypatch.setattr(library, "_library", library._load())
    assert "without its CPU kernels" in caplog.text
    with jaxreg.using_cpu_path("auto"):
        assert jaxreg.cpu_path() == "xla"


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_the_operations_of_the_branch_as_it_was_written(platform):
    def block(weights, x):
        y = jaxreg.group_norm(branch(x, *weights), num_groups=2)
        return jax.nn.relu(y * 0.5 + x)

    def operations(wrap):
        text = exported(lambda *args: wrap(lambda: block(*args)), platform).mlir_module()
        return sorted(re.findall(r"stablehlo\.(?!constant)\w+", text))

    assert operations(call_rewritten) == operations(lambda fn: fn())


def test_eager_calls_work_with_jit_disabled():
    with jax.disable_jit():
        assert_close(jaxreg.layer_norm(jnp.array([1.0, 3.0])), jnp.array([-1, 1]))


def test_a_users_pallas_kernel_is_left_alone():
    from jax.experimental import pallas

    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    jaxpr = jax.make_jaxpr(lambda x: jaxreg.gated_residual(True, call, x, WEIGHTS[1], rate=0.0))(X)
    assert "dot_general" in str(jaxpr) and "jaxreg_matmul" not in str(jaxpr)
