"""Tuning through a Dask cluster."""

import json

import pytest

import kimectl
from tests.gpu.checks import assert_right

BLOCK = {
    "dims": {"m": [2, 9]},
    "inputs": {"x": ["m", 200]},
    "weights": {"gamma": [200]},
    "ops": {"y": "rms_norm(x, gamma)"},
}


def test_a_plan_tuned_on_a_cluster_is_right_and_its_lock_rebuilds_it_here(write_spec, tmp_path, gpu):
    pytest.importorskip("distributed", reason="the cluster extra is optional")
    from tests.clusters import running_cluster

    spec, lock, warnings = write_spec(**BLOCK), tmp_path / "spec.lock", []
    with running_cluster(tmp_path) as cluster:
        cluster.add_worker("gpu", "--resources", "GPU=1", "--nthreads", 2)
        tuned = kimectl.compile(
            spec, tune=True, lock=lock, cluster=cluster.address, gpu=gpu.name, warn=warnings.append
        )
    assert all(step.tuned for bucket in tuned.programs[0].buckets for step in bucket.steps)
    assert_right(tuned, {"m": 9}, {"m": 2})
    assert [entry["gpu"] for entry in json.loads(lock.read_text())["choices"]] == [gpu.name] * 2
    assert kimectl.compile(spec, lock=lock, warn=warnings.append).key == tuned.key
    assert warnings == []
