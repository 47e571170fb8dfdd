from tests.cli.common import jaxreg


def test_the_two_branch_chain(tmp_path, capsys):
    flags = "--rates 0.2 0.5 --start 10 --branches 2 4 --threshold 14"
    text = jaxreg(capsys, "explain", *flags.split(), "--plot", tmp_path / "chain.png")
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert {"1 0 0.4 12 12.5 0 0", "mean 13.6 16 0.8 3", "inference 13.6 16 0 2"} <= set(rows)
    assert "1.3 of 2" in text and (tmp_path / "chain.png").exists()


def test_a_schedule(capsys):
    assert "40.25 of 54. Expected saving: 25.5%" in jaxreg(capsys, "explain", "--depth", 54)
    assert "--branches has 1" in jaxreg(capsys, "explain", "--depth", 3, "--branches", 1, status=2)
    assert "one or the other" in jaxreg(capsys, "explain", "--depth", 3, "--rates", 0.1, status=2)


def test_fixed_depth(capsys):
    text = " ".join(jaxreg(capsys, "explain", "--mode", "fixed-depth").split())
    assert "40 0.7500 41 0.2500" in text and "always runs 41, which saves 24.1%" in text
    flags = "--mode fixed-depth --rates 0.2 0.5 --start 10 --branches 2 4"
    text = " ".join(jaxreg(capsys, "explain", *flags.split()).split())
    assert "0 1 0.2 14 18 1 0 0.5 12 12.5 1 1 0.3 16 20.5 mean 13.6 16" in text
