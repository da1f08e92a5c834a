"""The reference on the device, and tuning from a spec to a lock file."""

import json

import kimectl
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


def test_a_tuned_plan_is_right_and_its_lock_rebuilds_it(write_spec, tmp_path):
    spec, lock, warnings = write_spec(**BLOCK), tmp_path / "spec.lock", []
    tuned = kimectl.compile(spec, tune=True, lock=lock, warn=warnings.append)
    assert all(step.tuned for step in tuned.programs[0].buckets[0].steps)
    assert_right(tuned, {"m": 9}, {"m": 2})
    assert {entry["line"] for entry in json.loads(lock.read_text())["choices"]} == {"n", "h", "y"}
    assert kimectl.compile(spec, lock=lock, warn=warnings.append).key == tuned.key
    assert warnings == []
