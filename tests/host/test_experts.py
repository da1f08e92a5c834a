"""`experts` is the mixture that each token would compute alone, in five launches."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from kimectl.base.errors import InputError
from kimectl.ir.evaluation import run_graph
from kimectl.passes.pipeline import lower
from kimectl.spec.load import spec_from_dict
from kimectl.spec.rows import row_dependence
from tests.state_cases import mixture

RNG = np.random.default_rng(0)
SHAPES = {"x": (9, 64), "scores": (9, 5), "gate": (5, 32, 64), "up": (5, 32, 64), "down": (5, 64, 32)}
GIVEN = {name: RNG.normal(size=shape) for name, shape in SHAPES.items()}


def by_tokens(x, scores, gate, up, down, top_k, normalize):
    for row, shares in zip(x, softmax(scores, axis=1), strict=True):
        chosen = sorted(range(len(shares)), key=lambda expert: -shares[expert])[:top_k]
        parts = (
            shares[e] * down[e] @ ((gate[e] @ row) * expit(gate[e] @ row) * (up[e] @ row)) for e in chosen
        )
        yield row + sum(parts) / (shares[chosen].sum() if normalize else 1)


@pytest.mark.parametrize(("top_k", "normalize"), [(1, False), (2, True), (3, False), (5, True)])
def test_each_token_gets_its_experts_weighted_sum(top_k, normalize):
    spec = spec_from_dict(mixture(f"top_k={top_k}, normalize={normalize}", dtype="f64", device_sizes=True))
    given = GIVEN | {"scores": GIVEN["scores"].round()}  # with ties, of which the first wins
    for graph in (spec.graph, lower(spec).graph):
        wanted = list(by_tokens(*given.values(), top_k, normalize))
        np.testing.assert_allclose(run_graph(graph, given)["y"], wanted, rtol=1e-9)
    assert len(lower(spec).tasks) == 5 and not row_dependence(spec, "tokens")


def test_a_nan_score_spoils_its_own_token_only_and_no_token_gives_nothing():
    spec, scores = spec_from_dict(mixture(dtype="f64")), GIVEN["scores"].copy()
    scores[4, 3] = np.nan
    result = run_graph(spec.graph, GIVEN | {"scores": scores})["y"]
    assert (
        np.isnan(result).all(axis=1).tolist()
        == np.isnan(result).any(axis=1).tolist()
        == [i == 4 for i in range(9)]
    )
    assert run_graph(spec.graph, GIVEN | {"x": GIVEN["x"][:0], "scores": scores[:0]})["y"].shape == (0, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("x, scores, gate, up, down", "top_k"),
        ("x, scores, gate, up, down, top_k=6", "top_k must be 1 to 5, but it is 6"),
        ("x, scores, gate, up, up, top_k=1", r"down must be \[5, 64, 32\]"),
        ("x, x, gate, up, down, top_k=1", r"scores must be \[tokens, 5\]"),
        ("x[0], scores, gate, up, down, top_k=1", r"x must be \[tokens, 64\]"),
        ("x, scores, gate[0], up, down, top_k=1", r"gate must be \[experts, inner, hidden\]"),
        ("cast(x, f32), scores, gate, up, down, top_k=1", "cast one"),
        ("x - x[0], scores, gate, up, down, top_k=1", "rows along 'tokens' depend on each other"),
        ("x, scores - scores[0], gate, up, down, top_k=1", "rows along 'tokens' depend on each other"),
    ],
)
def test_a_wrong_call_names_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        spec_from_dict(mixture(ops={"y": f"experts({arguments})"}, device_sizes=True))
