"""The reference on the device, and tuning from a spec to a lock file."""

import json

import numpy as np

import kimectl
from kimectl.bench.accuracy import compare_arrays, output_tolerance
from kimectl.bench.oracle import Oracle
from kimectl.bench.station import Station
from kimectl.runtime.resources import download
from kimectl.sizes import resolve
from kimectl.spec.load import load_spec
from kimectl.spec.reference import run_reference
from tests.gpu.checks import assert_right

BLOCK = {
    "dims": {"m": [9]},
    "inputs": {"x": ["m", 200]},
    "weights": {"gamma": [200], "gate": [331, 200], "up": [331, 200], "down": [200, 331]},
    "ops": {
        "n": "rms_norm(x, gamma)",
        "h": "gelu(linear(n, gate)) * linear(n, up)",
        "y": "linear(h, down) + x",
    },
}


def test_the_reference_on_the_device_agrees_with_numpy(write_spec):
    spec, dims, station = load_spec(write_spec(**BLOCK)), {"m": 9}, Station()
    oracle = Oracle(station, spec, dims)
    tensors = {}
    for tensor in (*spec.inputs, *spec.weights, *spec.outputs):
        tensors[tensor.name] = np.empty(resolve(tensor.shape, dims), tensor.dtype.numpy)
        download(tensors[tensor.name], oracle.addresses[tensor.name], station.stream.handle)
    assert abs(tensors["x"].astype(float).std() - 1) < 0.1
    comparison = compare_arrays(tensors["y"], run_reference(spec, tensors)["y"], output_tolerance(spec, "y"))
    assert comparison.fault == "" and comparison.error < 1e-4


def test_a_tuned_plan_is_right_and_its_lock_rebuilds_it(write_spec, tmp_path):
    spec, lock, warnings = write_spec(**BLOCK), tmp_path / "spec.lock", []
    tuned = kimectl.compile(spec, tune=True, lock=lock, warn=warnings.append)
    assert all(step.tuned for step in tuned.programs[0].buckets[0].steps)
    assert_right(tuned, {"m": 9}, {"m": 2})
    assert {entry["line"] for entry in json.loads(lock.read_text())["choices"]} == {"n", "h", "y"}
    assert kimectl.compile(spec, lock=lock, warn=warnings.append).key == tuned.key
    assert warnings == []
