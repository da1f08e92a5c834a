"""`run --line` on a GPU, where a line is stored, folded or fused away."""

import numpy as np
import pytest

from kimectl.tensorio.safetensors import read_tensors
from kimectl.verify.once import run_once, with_random_weights
from kimectl.verify.tolerance import compare_arrays
from tests.fused_specs import FUSED


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a decoder's block", {"s", "n", "h"}),
        ("an adapter merged at load", {"merged"}),
        ("attention", {"q", "k", "scores", "v"}),
    ],
)
def test_every_line_agrees_with_the_reference(compile_spec, tmp_path, name, stored):
    document, path = FUSED[name].document, tmp_path / "p.kime"
    with_random_weights(compile_spec(**document)).save(path)
    ours, right = (
        run_once(path, None, device, {"m": 37}, lines=list(document["ops"])) for device in ("cuda", "cpu")
    )
    assert list(ours.lines) == list(document["ops"])[:-1]
    assert {line for line, value in ours.lines.items() if value.source == "device"} == stored
    for line, value in ours.lines.items():
        assert value.array.shape == right.lines[line].array.shape
        assert compare_arrays(value.array, right.lines[line].array, 0.03).error < 0.03, line


def test_the_table_says_what_computed_each_line(compile_spec, cli, tmp_path):
    with_random_weights(compile_spec(**FUSED["a layer, one op a line"].document)).save(tmp_path / "p.kime")
    done = cli("run", "p.kime", "--check", "--line", "a", "--line", "d", "-o", "out.safetensors")
    assert done.returncode == 0, done.stderr
    rows = {row.split()[0]: row for row in done.stdout.splitlines() if row.strip()}
    assert "NumPy" not in rows["a"] and "the GPU" in rows["a"] and "NumPy" in rows["d"]
    written = read_tensors(tmp_path / "out.safetensors")
    assert written.keys() == {"a", "d", "y"} and np.isfinite(written["d"].astype(np.float32)).all()
