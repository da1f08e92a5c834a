"""The short cuts through a family's candidates give what the whole ranking does."""

import pytest

from kimectl.base.files import PLANS
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.families.table import choices_like, ranked_choices
from kimectl.passes.pipeline import lower
from kimectl.spec.load import load_spec


def sites(name):
    spec = load_spec(PLANS / f"{name}.yaml")
    return [(task, dims, DEFAULT_TARGET) for task in lower(spec).tasks for dims in spec.buckets]


@pytest.mark.parametrize("name", ["bert-ffn", "int4-linear", "resnet50-bottleneck"])
def test_the_first_few_lead_the_whole_ranking(name):
    for site in sites(name):
        assert ranked_choices(*site, count=7) == ranked_choices(*site)[:7] == ranked_choices(*site, count=7)


def test_a_products_choice_is_found_from_its_own_text_and_from_a_variants():
    products = [site for site in sites("bert-ffn") if ranked_choices(*site)[0].family in ("tile", "stream")]
    assert products
    for site in products:
        for choice in ranked_choices(*site)[::97]:
            for spelt in (choice, *choice.variants(*site[:2])[:2]):
                assert choices_like(*site, str(spelt)) == [choice]


@pytest.mark.parametrize("text", ["", "tile", "other tile_m=64", "tile tile_m=63 tile_n=x", "tile tile_m=²"])
def test_a_text_that_is_no_choice_finds_none(text):
    assert choices_like(*sites("bert-ffn")[0], text) == []
