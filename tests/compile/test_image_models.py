"""The image models' plans."""

import pytest

import kimectl
from tests.model_folders import seeded

pytest.importorskip("transformers")


@pytest.mark.parametrize("architecture", ["ViTModel", "ResNetForImageClassification"])
def test_one_graph_serves_a_buckets_sizes_and_addresses(architecture, tmp_path):
    seeded(tmp_path, architecture, **({"depths": [1], "hidden_sizes": [64]} if "Res" in architecture else {}))
    (program,) = kimectl.compile(tmp_path, dtype="f16", dims={"batch": 4}, arch="sm_90a").programs
    assert program.movers and "pixel_values" in {each.name for each in program.buckets[0].fixed}
