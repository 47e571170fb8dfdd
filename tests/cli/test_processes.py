"""Runs in processes of their own: signals, kills, full disks and several hosts."""

import os
import random
import resource
import signal
import time

import jax
import pytest

import jaxreg
from jaxreg.cli._train import _describe_path
from jaxreg.data import load
from jaxreg.runs._run import Run
from jaxreg.runs._settings import Settings
from tests.cli.common import TINY, metrics
from tests.helpers import assert_close, finish, instruction_sets, start
from tests.training.addresses import free_address


def train(out, *flags, epochs=3, **options):
    # A bias that batch norm cancels has only rounding error for a gradient. Adam would turn that
    # into full steps, and runs on different numbers of devices would drift apart.
    flags = "--optimizer", "sgd", "--epochs", epochs, "--out", out, *flags
    return start("-m", "jaxreg", "train", *TINY, *flags, **options)


def latest(out):
    return max(
        (int(path.name) for path in (out / "checkpoints").glob("*") if path.name.isdigit()),
        default=0,
    )


def wait_for_progress(process, out):
    before, deadline = latest(out), time.monotonic() + 300
    while latest(out) == before:
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[0]
        time.sleep(0.005)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    finish(train(out))
    return metrics(out)


def test_kills_signals_and_a_full_disk_change_no_bit(tmp_path, unbroken):
    # Saving at every step puts most kills in the middle of a save.
    delays = random.Random(0)
    for _ in range(2):
        process = train(tmp_path, "--checkpoint-every", 1)
        wait_for_progress(process, tmp_path)
        time.sleep(delays.uniform(0, 0.3))
        process.kill()
        finish(process, -signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGINT):
        process = train(tmp_path, "--checkpoint-every", 7)
        wait_for_progress(process, tmp_path)
        process.send_signal(number)
        output = finish(process, 128 + number)
        assert f"Stopped after step {latest(tmp_path)}." in output and "Traceback" not in output
    saved = latest(tmp_path)
    process = train(tmp_path)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
    output = finish(process, 1)
    assert "Could not save" in output and "Traceback" not in output and latest(tmp_path) == saved
    finish(train(tmp_path))
    assert metrics(tmp_path) == unbroken


def test_two_processes_equal_one_and_restore_on_other_devices(tmp_path, unbroken):
    address = free_address()
    flags = ["--coordinator", address, "--num-processes", 2, "--checkpoint-every", 5]
    processes = [train(tmp_path, *flags, "--process-id", i) for i in range(2)]
    try:
        while latest(tmp_path) < 45:
            wait_for_progress(processes[0], tmp_path)
        os.kill(processes[1].pid, signal.SIGTERM)
        first, second = (finish(process, 128 + signal.SIGTERM) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert (
        "Device: 2 x cpu" in first
        and "JAX formulas" in first
        and "epoch   1" in first
        and "epoch" not in second
    )
    assert "Resuming" in finish(train(tmp_path, devices=4))
    assert_close(metrics(tmp_path), unbroken, 1e-4)


def test_a_signal_after_the_last_step_is_not_lost(tmp_path):
    run = Run(Settings(model="mlp", depth=1, width=8, epochs=1), load("digits"), tmp_path)
    with pytest.raises(InterruptedError, match=f"Stopped after step {run.total_steps}"):
        run.execute(on_epoch=lambda line: signal.raise_signal(signal.SIGTERM))
    assert (tmp_path / "summary.json").exists()


SIGNAL_WHILE_LOADING = """
import os, signal, sys
from jaxreg.cli import main
from jaxreg.runs._settings import Settings

load = Settings.load_data
Settings.load_data = lambda self: (os.kill(os.getpid(), signal.SIGTERM), load(self))[1]
sys.exit(main(sys.argv[1:]))
"""


def test_a_signal_during_start_up_stops_every_process(tmp_path):
    flags = ["--coordinator", free_address(), "--num-processes", 2, "--process-id"]
    command = ["train", *TINY, "--epochs", 3, "--out", tmp_path, *flags]
    processes = [start("-m", "jaxreg", *command, 0), start("-c", SIGNAL_WHILE_LOADING, *command, 1)]
    try:
        for process in processes:
            assert "Stopped after step 0." in finish(process, 128 + signal.SIGTERM)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("path", ["off", "xla", *instruction_sets()[-1:]])
def test_train_says_which_code_runs(path, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    expected = {"off": "plain JAX formulas", "xla": "CPU rewrites"}.get(path, f"{path} kernels")
    with jaxreg.using_cpu_path(path):
        assert _describe_path().endswith(expected)
