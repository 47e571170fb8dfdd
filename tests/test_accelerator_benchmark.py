import json

import jax
import pytest

from benchmarks import _h100, accelerator
from benchmarks._accelerator_models import MODELS


@pytest.mark.parametrize(("name", "millions"), [("vit", 86.6), ("gpt2", 124.4)])
def test_the_models_have_their_published_sizes(name, millions):
    size = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(MODELS[name].weights)))
    assert size / 1e6 == pytest.approx(millions, abs=0.05)


@pytest.mark.slow
def test_every_contender_runs(tmp_path):
    accelerator.main(["vit", "--quick", "--rounds", "1", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "accelerator.json").read_text())["vit"]
    assert list(results["times"]["contenders"]) == list(accelerator.stacks(unrolled=True))
    with_conditionals = [name for name, row in results["programs"].items() if row["conditionals"]]
    assert with_conditionals == ["batch", "row, skip"]


def test_tiny_steps_are_counted_and_timed(tmp_path, monkeypatch):
    ways = accelerator.stacks(unrolled=False)
    few = {name: ways[name] for name in (accelerator.SAME_REMAT, "fixed-depth")}
    monkeypatch.setattr(accelerator, "stacks", lambda unrolled: few)
    accelerator.main(["gpt2", "--quick", "--rounds", "1", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "accelerator.json").read_text())
    masked, fixed = results["gpt2"]["programs"].values()
    # For each of 16 tokens, forward and backward: 12 squares of the width, and 4 keys and values.
    layer = 3 * 16 * 2 * (12 * 8 * 8 + 2 * 4 * 8)
    assert (masked["flops"] - fixed["flops"], fixed["conditionals"]) == (layer, 0)
    assert list(results["gpt2"]["times"]["contenders"]) == list(few)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_a_missing_plugin_is_explained(monkeypatch):
    def refuse(*args, **kwargs):
        raise NotImplementedError("topology not implemented for cuda")

    monkeypatch.setattr(_h100.topologies, "get_topology_desc", refuse)
    with pytest.raises(SystemExit, match=r"jax\[cuda13\].*--quick"):
        accelerator.main([])
