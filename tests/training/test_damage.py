"""A damaged checkpoint is named and kept, and the one before it is used."""

import shutil

import jax
import jax.numpy as jnp
import optax
import pytest

from jaxreg.training import Checkpoints, init_state
from tests.helpers import normal


def make(step):
    state = init_state(jax.random.key(0), normal(500, seed=step), optax.sgd(0.1))
    return state._replace(step=jnp.int32(step))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with Checkpoints(folder := tmp_path_factory.mktemp("saved")) as checkpoints:
        for step in (1, 2):
            checkpoints.save(make(step), {"step": step})
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def as_format_1(step):
    (step / "checksums.json").unlink()
    (step / "info/metadata").write_text('{"format": 1, "info": null}')
    return step


def test_the_latest_info_is_that_of_the_newest_intact_step(folder):
    with Checkpoints(folder, read_only=True) as checkpoints:
        for step in (2, 1):
            assert checkpoints.latest_info == {"step": step}
            (folder / str(step) / "checksums.json").unlink()
        assert checkpoints.latest_info is None


def test_a_flipped_bit_in_any_file_is_found(folder):
    files = [path for path in (folder / "2").glob("*/**/*") if path.is_file()]
    assert len(files) > 5
    with Checkpoints(folder, read_only=True) as checkpoints:
        for path in (*files, folder / "2/checksums.json"):
            whole = path.read_bytes()
            flipped = bytearray(whole)
            flipped[len(whole) // 2] ^= 1
            path.write_bytes(flipped)
            with pytest.warns(UserWarning, match="Step 2 .* is damaged"):
                state, info = checkpoints.restore(make(0))
            assert (state.params == make(1).params).all() and info == {"step": 1}
            path.write_bytes(whole)
        assert checkpoints.restore(make(0))[1] == {"step": 2}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda step: shutil.rmtree(step / "info"), "info/metadata is missing"),
        (empty, "info/metadata is missing"),
        (lambda step: (step / "info/metadata").write_text(""), "info/metadata is not a JSON"),
        (lambda step: (step / "info/metadata").write_text("{}"), "no format"),
        (lambda step: (step / "checksums.json").unlink(), "checksums.json is missing"),
        (lambda step: (step / "checksums.json").write_text("{}"), "checksums.json is incomplete"),
        (lambda step: shutil.rmtree(step / "state"), "state/.* is missing"),
        (lambda step: empty(as_format_1(step) / "state"), "state/ cannot be read"),
        (lambda step: empty(as_format_1(step) / "state/ocdbt.process_0"), "state/ cannot be read"),
    ],
)
def test_training_goes_on_from_the_step_before(folder, damage, cause):
    damage(folder / "2")
    damaged = contents(folder / "2")
    with Checkpoints(folder) as checkpoints:
        with pytest.warns(UserWarning, match=f"Step 2 .*{cause}.* step 1 is used") as caught:
            assert checkpoints.restore(make(0))[1] == {"step": 1}
        assert "\n" not in str(caught[0].message) and checkpoints.latest_step == 1
        checkpoints.save(make(2))
        checkpoints.save(make(3))
    assert (folder / "2.damaged").is_dir() and contents(folder / "2.damaged") == damaged


def test_a_save_keeps_the_damaged_step_that_it_replaces(folder):
    with Checkpoints(folder) as checkpoints:
        for _ in range(2):
            shutil.rmtree(folder / "2/info")
            checkpoints.save(make(2), "again")
        assert checkpoints.restore(make(0))[1] == "again"
    assert sorted(path.name for path in folder.iterdir()) == ["1", "2", "2.damaged", "2.damaged-2"]


def test_a_damaged_step_does_not_count_towards_keep(folder):
    (folder / "2/info/metadata").write_text("")
    with Checkpoints(folder) as checkpoints:
        with pytest.warns(UserWarning, match="Step 2 .* is damaged"):
            checkpoints.save(make(3))
        assert sorted(path.name for path in folder.iterdir()) == ["1", "2.damaged", "3"]
        checkpoints.save(make(4))
    assert sorted(path.name for path in folder.iterdir()) == ["2.damaged", "3", "4"]


def test_with_no_intact_step_nothing_moves_and_nothing_starts_afresh(folder):
    empty(folder / "1")
    (folder / "2/info/metadata").write_text("")
    before = contents(folder)
    with Checkpoints(folder) as checkpoints, pytest.raises(ValueError, match=r"step 2: .*step 1: "):
        checkpoints.restore(make(0))
    assert contents(folder) == before and (folder / "1").is_dir()


def test_orbaxs_own_record_of_a_step_is_not_needed(folder):
    (folder / "2/_CHECKPOINT_METADATA").write_text("{")
    with Checkpoints(folder) as checkpoints:
        assert checkpoints.restore(make(0))[1] == {"step": 2}
