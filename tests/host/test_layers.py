"""What the tools make of a repeated block: its groups, its live lines and the part of it that is tuned."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import yaml

from kimectl.base.files import PLANS
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.cli.graph_text import graph_text
from kimectl.ir.evaluation import run_definitions
from kimectl.passes.explain import explain_spec
from kimectl.passes.pipeline import lower
from kimectl.plan.layers import any_round, group_label, group_rounds
from kimectl.planner.selection import Selection
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.tune.chain import chain_winner, is_deep, timed_part
from kimectl.tune.tuner import _sampling, minor_sites
from kimectl.verify.live import LiveLines
from kimectl.verify.samples import distributions, random_array
from tests.sized_specs import ENCODER


def encoder(layers=4):
    return check_spec(yaml.safe_load(ENCODER.replace("layers: 4", f"layers: {layers}")), "encoder")


def chain_of(spec):
    return Selection(spec, lower(spec), DEFAULT_TARGET).chains[0]


def test_only_rounds_are_starred():
    assert any_round("stage.2.block.10.q.1 * 0.5 + y.1, h2.3.x") == "stage.*.block.*.q.1 * 0.5 + y.1, h2.*.x"


def test_a_group_has_one_launch_of_each_round_that_is_alike():
    steps = [("x", "a")]
    for layer in range(3):
        steps += [
            (f"l.{layer}.q", "copy"),
            (f"l.{layer}.q", "copy"),
            (f"l.{layer}.a", "odd" if layer else "b"),
        ]
    groups = group_rounds([*steps, ("y", "a")], lambda step: step[0], lambda step: step[1])
    labels = [group_label(group[0][0], group) for group in groups]
    assert labels == ["x", "l.*.q ×3", "l.*.q ×3", "l.0.a", "l.*.a ×2", "y"]


def test_the_graph_of_more_layers_is_no_longer():
    short, long = (graph_text("", explain_spec(encoder(layers), DEFAULT_TARGET)) for layers in (4, 12))
    assert "layer.*.h ×12" in long
    assert len(long.splitlines()) == len(short.splitlines())


def test_a_walk_through_the_lines_computes_each_once_and_holds_few():
    spec, dims, runs = encoder(12), {"tokens": 5, "sequences": 2}, Counter()
    spread = distributions(spec)
    given = {each.name: random_array(each, spread[each.name], dims) for each in (*spec.inputs, *spec.weights)}
    right = dict(run_definitions(spec.lines, given, dims))

    def run(lines, values):
        runs.update(line.name for line in lines)
        return run_definitions(lines, values, dims)

    live, known = LiveLines(spec.graph, given, run), set()
    for line in spec.lines:
        live.advance(known)
        np.testing.assert_array_equal(live[line.name], right[line.name])
        assert len(live.held) - len(given) <= 4
        known.add(line.name)
    assert set(runs.values()) == {1}
    late = LiveLines(spec.graph, given, partial(run_definitions, dims=dims))
    np.testing.assert_array_equal(late["pooled"], right["pooled"])
    assert late.held.keys() - given.keys() == {"pooled"}


def test_a_models_first_layers_stand_for_its_chain():
    chain = chain_of(encoder(24))
    part, repeated = timed_part(chain), {site for site, count in Counter(chain).items() if count > 1}
    assert is_deep(chain) and len(part) < 12
    assert all(part.count(site) >= 2 for site in repeated)
    assert minor_sites(chain) == set(chain) - repeated


def test_a_models_long_launches_rotate_through_few_copies_of_its_weights():
    spec = check_spec(yaml.safe_load(ENCODER.replace("[32, 512]", "[32, 200000]")), "encoder")
    chains = Selection(spec, lower(spec), DEFAULT_TARGET).chains
    small, large = (next(site for site in chain if site.task.line == "layer.0.h") for chain in chains[::3])
    weight = 256 * 128 * 2
    assert _sampling(small, [small], deep=True)[1] >= 128 * weight
    assert _sampling(large, [large], deep=True)[1] <= 32 * weight
    assert _sampling(large, [large], deep=False)[1] >= 200_000_000


def test_a_spec_with_no_block_is_no_model():
    for chain in (chain_of(load_spec(PLANS / "resnet18.yaml")), chain_of(encoder(1))):
        assert not is_deep(chain) and not minor_sites(chain)


@pytest.mark.parametrize(
    ("other", "winner"),
    [([99] * 5 + [120], 1), ([99] * 4 + [101] * 2, 0), ([99.9] * 6, 0), ([101] * 6, 0)],
    ids=["one bad round", "two bad rounds", "too little", "slower"],
)
def test_a_finalist_must_make_the_chain_faster_steadily(other, winner):
    assert chain_winner({0: [100] * 6, 1: other}) == winner


def test_two_lines_that_are_alike_after_the_layers_do_not_lengthen_the_timed_part():
    document = yaml.safe_load(ENCODER.replace("layers: 4", "layers: 24"))
    part = timed_part(chain_of(check_spec(document, "encoder")))
    document["ops"] |= {"once": "softmax(pooled)", "twice": "softmax(once)"}
    chain = chain_of(check_spec(document | {"outputs": ["pooled", "once", "twice"]}, "encoder"))
    assert chain[-1] == chain[-2] and len(timed_part(chain)) == len(part)
