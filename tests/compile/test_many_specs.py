"""`kimectl compile` with several specs."""

import numpy as np
import pytest

import kimectl
from kimectl.tensorio.safetensors import write_tensors

SPEC = {"inputs": {"x": [4, 64]}, "ops": {"y": "relu(x)"}}


def test_a_bad_spec_loses_no_other_plan(write_spec, cli, tmp_path):
    write_spec(file="a.yaml", **SPEC)
    write_spec(file="bad.yaml", **SPEC | {"ops": {"y": "relu(z)"}})
    last = write_spec(file="c.v2.yml", **SPEC | {"ops": {"y": "x + x"}})
    done = cli("compile", "a.yaml", "bad.yaml", "c.v2.yml", "-o", "out/plans/")
    assert done.returncode == 2
    assert done.stderr.startswith("error: bad.yaml:") and "1 of 3 specs failed: bad.yaml" in done.stderr
    assert sorted(path.name for path in (tmp_path / "out/plans").iterdir()) == ["a.kime", "c.v2.kime"]
    kimectl.compile(last).save(tmp_path / "alone.kime")
    assert (tmp_path / "out/plans/c.v2.kime").read_bytes() == (tmp_path / "alone.kime").read_bytes()


def test_each_spec_has_the_lock_beside_it(write_spec, cli, tmp_path):
    (tmp_path / "zoo").mkdir()
    for name in "ab":
        write_spec(file=f"zoo/{name}.yaml", **SPEC)
    (tmp_path / "zoo/a.lock").write_text('{"format": 1, "choices": []}')
    done = cli("compile", "zoo/a.yaml", "zoo/b.yaml", "--locks")
    assert "warning: zoo/a.yaml: zoo/a.lock has no" in done.stderr
    assert "error: zoo/b.yaml: cannot read zoo/b.lock" in done.stderr
    assert done.returncode == 2 and [path.name for path in tmp_path.glob("*.kime")] == ["a.kime"]
    done = cli("compile", "zoo/a.yaml", "zoo/b.yaml")
    assert done.returncode == 0 and "zoo/a.lock has no" in done.stderr and "b.lock" not in done.stderr


def test_forgetting_the_weights_loses_no_plans_weights(write_spec, cli, tmp_path):
    write_spec(file="a.yaml", inputs={"x": [8]}, weights={"w": [8]}, ops={"y": "x * w"})
    write_spec(file="b.yaml", **SPEC)
    write_tensors(tmp_path / "w.safetensors", {"w": np.ones(8, np.float32)})
    assert cli("compile", "a.yaml", "--weights", "w.safetensors").returncode == 0
    full = (tmp_path / "a.kime").read_bytes()
    for specs in (["a.yaml"], ["a.yaml", "b.yaml"]):
        done = cli("compile", *specs)
        assert done.returncode == 2 and "add --weights, or --strip" in done.stderr
        assert (tmp_path / "a.kime").read_bytes() == full
    assert "stripped" in cli("compile", "a.yaml", "--strip").stdout
    assert cli("compile", "a.yaml").returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.yaml other/a.yml", "a.yaml and other/a.yml would both be written to a.kime"),
        ("a.yaml b.yaml -o both.kime", "-o names a folder"),
        ("a.yaml b.yaml --lock both.lock", "use --locks"),
        ("a.yaml --lock a.lock --locks", "exclude each other"),
        ("a.yaml --locks --no-lock", "exclude each other"),
        ("a.yaml --weights w.npz --strip", "exclude each other"),
        ("k.cu a.yaml", "several specs, or one kernel"),
        ("k.cu --cluster x", "--cluster is an option for a spec"),
        ("a.yaml --gpu H100", "needs --cluster and --tune"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_whole(write_spec, cli, tmp_path, words, message):
    write_spec(file="a.yaml", **SPEC)
    done = cli("compile", *words.split())
    assert done.returncode == 2 and message in done.stderr
    assert not list(tmp_path.glob("*.kime"))
