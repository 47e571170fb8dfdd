import gc
import os

import jax
import pytest
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

# Most of the suite's time goes to the compiler. `XLA_FLAGS= pytest` tests fully optimised code.
FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
# The older emitters take half the time, where XLA still has them.
FLAGS += " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
FLAGS += " --xla_gpu_autotune_level=0"
os.environ.setdefault("XLA_FLAGS", FLAGS)
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000)  # Tracing makes many objects, and few cycles.
# A CPU multiplies in float32 anyway, and there this would turn Winograd off.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _compile_each_program_once(tmp_path_factory):
    """Many tests share a model or a reference, and so do the processes that they start."""
    options = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    compilation_cache.reset_cache()  # Collecting the tests has already compiled something.


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    # Thousands of live CPU executables exhaust a process's memory maps.
    yield
    if len(jax.devices()[0].client.live_executables()) > 1000:
        jax.clear_caches()
