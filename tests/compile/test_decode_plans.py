"""What the decoding family offers, and that its first choices compile at full speed."""

import pytest

from kimectl.base.targets import TARGETS
from kimectl.base.tensors import SCHEMES
from kimectl.passes.pipeline import lower
from kimectl.planner.selection import Selection
from kimectl.spec.load import load_spec
from tests.host.product_specs import GATED_GROUPS, grouped

GATED = "silu(linear(x, w)) * linear(x, v) + r"


def draft_of(write_spec, scheme, buckets, k, group, **more):
    weight = {"shape": [1000, k], "quantize": scheme, "group": group}
    spec = load_spec(
        write_spec(
            dims={"m": buckets},
            inputs={"x": ["m", k], "r": ["m", 1000]},
            weights={"w": weight, "v": dict(weight)},
            ops={"y": GATED},
            **more,
        )
    )
    return Selection(spec, lower(spec), TARGETS["sm_90a"])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_gated_pair_is_one_launch_that_neither_spills_nor_serialises(write_spec, scheme):
    selection = draft_of(write_spec, scheme, [4, 2000], 2048, 32)
    selection.choose_by_model()
    assert [
        (selection.choices[site].family, selection.built[site].spill_penalty) for site in selection.sites
    ] == [("decode", 0)] * 2


@pytest.mark.parametrize("blocks", [1, 6, 7, 40])
def test_no_stage_reaches_past_the_weight(write_spec, blocks):
    selection = draft_of(write_spec, "int4", [1, 16, 100], 128 * blocks - 32, 32)
    for site in selection.sites:
        ranked = selection.ranked(site)
        for choice in ranked + [each for best in ranked[:5] for each in best.variants(site.task, site.dims)]:
            steps, rest = divmod(blocks, choice.settings["depth"])
            assert rest == 0 and steps >= choice.settings["split"], choice


def test_batch_invariance_rules_out_splits(write_spec):
    selection = draft_of(write_spec, "int4", [1, 64, 4096], 4096, 128, batch_invariant=True)
    assert {choice.settings["split"] for site in selection.sites for choice in selection.ranked(site)} == {1}


@pytest.mark.parametrize(
    ("scheme", "n", "families"),
    [("int4", 192, {"decode"}), ("uint8", 64, {"decode"}), ("int4", 200, {"dequantize", "stream", "tile"})],
)
def test_experts_of_whole_blocks_are_decoded_in_registers(write_spec, scheme, n, families):
    document = grouped(GATED_GROUPS, [8, 2000], 16, n, 256, "bf16")
    document["weights"] |= {name: {"shape": [16, n, 256], "quantize": scheme} for name in "wv"}
    spec = load_spec(write_spec(**document))
    selection = Selection(spec, lower(spec), TARGETS["sm_90a"])
    selection.choose_by_model()
    assert {selection.choices[site].family for site in selection.sites} <= families
    assert not any(selection.built[site].spill_penalty for site in selection.sites)
