"""Run folders that are damaged, locked or remote, and data that does not fit a run."""

import errno
import fcntl
import json
import os
import shutil
import stat

import numpy as np
import pytest

from jaxreg.cli import _train, main
from jaxreg.runs import _folder, load_model
from tests.cli.common import TINY, jaxreg, metrics
from tests.helpers import ROOT

X = np.random.default_rng(0).uniform(0, 255, (100, 3)).astype("float32")
Y = np.array([1, 2**63 + 1], np.uint64)[(X[:, 0] > 128).astype(int)]


def write_data(path, x):
    np.savez(path, x_train=x, y_train=Y, x_test=x, y_test=Y)
    return path


def command(run):
    flags = ["--epochs", 2, "--checkpoint-every", 1, "--data", run.parent / "data.npz"]
    return [str(word) for word in ("train", *TINY, *flags, "--out", run)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    write_data(root / "data.npz", X)
    assert main(command(root / "run")) == 0
    return root


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxreg.cli._train.save_plot", lambda *args: None)
    return shutil.copytree(finished, tmp_path / "copy") / "run"


def warning(capsys, *args):
    assert main(list(map(str, args))) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxreg: warning: ")
    return line


def test_a_run_resumes_from_the_newest_intact_checkpoint(run, capsys):
    before = metrics(run)
    shutil.rmtree(run / "checkpoints/4/info")
    assert "step 3 is used" in warning(capsys, "evaluate", run)
    assert not (run / "checkpoints/4.damaged").exists()
    assert "info/metadata is missing" in warning(capsys, *command(run))
    assert metrics(run) == before and (run / "checkpoints/4.damaged/state").is_dir()
    for step in (3, 4):
        (run / f"checkpoints/{step}/info/metadata").write_text("")
    assert "Every checkpoint" in jaxreg(capsys, *command(run), status=1) and metrics(run) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"settings": None}, "settings is null"),
        ({"settings": {"data": "digits"}}, "lack model"),
        ({"settings": {"model": "mlq"}}, 'model is "mlq"'),
        ({"input_shape": "3"}, "input_shape is"),
        (None, "not a JSON object"),
    ],
)
def test_a_damaged_description(run, tmp_path, capsys, change, cause):
    def damage(folder):
        stored = json.loads((folder / "run.json").read_text())
        text = json.dumps(stored | change) if change else ""
        (folder / "run.json").write_text(text)
        return stored, text

    stored, text = damage(run)
    assert cause in warning(capsys, *command(run))
    assert json.loads((run / "run.json").read_text()) == stored
    assert (run / "run.json.damaged").read_text() == text

    # The checkpoints of format 1 have no copy.
    old = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "old")
    text = damage(old)[1]
    assert cause in jaxreg(capsys, "evaluate", old, status=1)
    assert (old / "run.json").read_text() == text


def test_evaluate_checks_the_scale_of_other_data(run, capsys):
    other = run.parent / "other.npz"
    error = jaxreg(capsys, "evaluate", run, "--data", write_data(other, X / 255), status=1)
    assert "with mean 0.5" in error and "trained on inputs with mean 1" in error
    assert "scale" in warning(capsys, "evaluate", run, "--data", write_data(other, X - 128))


@pytest.mark.parametrize("args", ["train --out", "compare --out", "evaluate"])
def test_a_url_is_refused_before_any_work(args, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    error = jaxreg(capsys, *args.split(), "gs://bucket/run", "--data", "missing.npz", status=1)
    assert "gs:// URL" in error and not os.listdir()
    with pytest.raises(ValueError, match="s3:// URL"):
        load_model("s3://bucket/run")


def test_the_lock_holds_under_the_rules_of_nfs(tmp_path, monkeypatch):
    flock = fcntl.flock

    def between_hosts(descriptor, kind):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return  # The lock stays on its host.
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, kind)

    monkeypatch.setattr(fcntl, "flock", between_hosts)
    for _ in range(2):
        with _folder.locked(tmp_path, "run.json"), pytest.raises(ValueError, match="in use"):
            _folder.locked(tmp_path, "run.json").__enter__()


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert _train.parse_with_recipe(_train.Flags, "train", ["--out=~/run"]).out == tmp_path / "run"
