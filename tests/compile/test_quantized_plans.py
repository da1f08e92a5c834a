import json

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.plan.file import read_plan
from kimectl.tensorio.quantize import dequantize, error_of, quantize, squares
from kimectl.tensorio.safetensors import read_tensors, write_tensors
from kimectl.tensorio.values import quantization_error
from tests.host.quantized_samples import checkpoint, embedding_spec, quantized

WEIGHT = quantized("int4", 64, (128, 128), source="l.weight")
GIVEN = np.random.default_rng(0).standard_normal(WEIGHT.shape).astype(WEIGHT.dtype.numpy)
SMALL = quantize(WEIGHT, GIVEN)
VALUES = dequantize(WEIGHT, SMALL)
ERROR = error_of(squares(GIVEN, VALUES))


@pytest.fixture
def spec(write_spec, tmp_path):
    write_tensors(tmp_path / "w.safetensors", {"l.weight": GIVEN})

    def write(**form):
        weights = {"w": {"shape": [128, 128], "from": "l.weight", **form}}
        return write_spec(inputs={"x": [128, 128]}, weights=weights, ops={"y": "linear(x, w)"})

    return write


@pytest.fixture
def plan(spec, tmp_path):
    plan = kimectl.compile(spec(quantize="int4", group=64), arch="sm_90a", weights=tmp_path / "w.safetensors")
    plan.save(tmp_path / "p.kime")
    return plan


def weight_in_use(loaded):
    return loaded(x=np.eye(128, dtype=GIVEN.dtype)).T


def test_the_file_holds_only_the_small_form_and_its_error(plan, tmp_path):
    from safetensors import safe_open

    with safe_open(tmp_path / "p.kime", "np") as file:
        np.testing.assert_array_equal(file.get_tensor("weights/w"), SMALL)
    stored = read_plan(tmp_path / "p.kime")
    assert stored.weights == (WEIGHT,) and stored.key == plan.key
    assert quantization_error(stored.values["w"]) == pytest.approx(ERROR)
    assert plan.programs[0].weight_bytes == SMALL.nbytes
    with kimectl.load(stored, "cpu") as loaded:
        assert (weight_in_use(loaded) == VALUES).all()
        for source in ({"w": GIVEN}, tmp_path / "w.safetensors", tmp_path / "p.kime"):
            loaded.refit({"w": -GIVEN})
            loaded.refit(source)
            loaded.save(tmp_path / "again.kime")
            assert (tmp_path / "again.kime").read_bytes() == (tmp_path / "p.kime").read_bytes()


def test_a_refit_takes_a_quantised_dict_or_changes_nothing(plan):
    tensors, wanted = checkpoint(WEIGHT, (1, 64))
    with kimectl.load(plan, "cpu") as loaded:
        loaded.refit(tensors)
        tensors["l.weight_packed"][:] = 0
        with pytest.raises(InputError, match="NaN or infinite"):
            loaded.refit({"w": np.full(WEIGHT.shape, np.nan)})
        assert (weight_in_use(loaded) == wanted).all()


@pytest.mark.parametrize("form", [{}, {"quantize": "fp4", "group": 64}, {"quantize": "int4"}])
def test_another_form_has_another_key_and_does_not_take_these_codes(plan, spec, tmp_path, form):
    other = kimectl.compile(spec(**form), arch="sm_90a")
    assert other.key != plan.key
    with pytest.raises(InputError, match=r"that plan holds it as .*int4 in groups of 64"):
        kimectl.load(other, "cpu").refit(tmp_path / "p.kime")


def test_the_commands_report_quantisation_error_apart(cli, spec, tmp_path):
    line, path = f"w: int4 in groups of 64, quantisation error {ERROR:.2%}", spec(quantize="int4", group=64)
    assert (
        line in cli("compile", path, "--arch", "sm_90a", "--weights", "w.safetensors", "-o", "p.kime").stdout
    )
    (weight,) = json.loads(cli("inspect", "p.kime", "--json").stdout)["weights"]
    assert weight["quantization"] == {"scheme": "int4", "group": 64} and weight["bytes"] == SMALL.nbytes
    assert weight["quantization_error"] == pytest.approx(ERROR)
    assert cli("refit", "p.kime", "--strip").returncode == 0
    checked = cli("run", "p.kime", "--check", "--device", "cpu", "-o", "y.safetensors")
    assert checked.returncode == 0 and "quantisation error" in checked.stdout
    assert read_tensors(tmp_path / "y.safetensors")["y"].any()
    assert line in cli("refit", "p.kime", "--weights", "w.safetensors").stdout


@pytest.mark.parametrize(("arch", "ids"), [("sm_90a", "ids"), ("sm_80", "clamp(ids[1:], min=0)")])
def test_an_embedding_expands_only_the_rows_that_it_takes(arch, ids):
    plan = kimectl.compile(embedding_spec(ids, rows=100_000), arch=arch)
    assert max(bucket.arena_bytes for bucket in plan.programs[0].buckets) < 100_000
