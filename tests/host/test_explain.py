"""`inspect --graph`."""

import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kimectl.base.files import PLANS
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.cli.graph_picture import draw
from kimectl.passes.explain import explain_spec
from kimectl.spec.load import load_spec, spec_from_dict
from tests.fused_specs import FUSED, random_graph

GOLDEN = Path(__file__).parent.parent / "golden"
DOCUMENTS = [case.document for case in FUSED.values()] + [random_graph(seed) for seed in range(8)]


@pytest.mark.parametrize("document", DOCUMENTS)
def test_each_line_is_accounted_for_once(document):
    graph = explain_spec(spec_from_dict(document), DEFAULT_TARGET)
    launches = graph.folds + graph.launches
    stored = [value for launch in launches for value in launch.stores]
    names = [value.name for value in stored if "." not in value.name]
    names += [*(name for launch in launches for name in launch.fused), *graph.in_place, *graph.unused]
    assert sorted(names) == sorted(document["ops"])
    assert all(value.reason for value in stored)


def test_the_text_says_what_became_of_each_line(cli, write_spec, tmp_path):
    document = FUSED["a decoder's block"].document
    ops = {"same": "x", "spare": "x * 2"} | document["ops"] | {"s": "same + r"}
    done = cli(
        "inspect", write_spec(**document | {"ops": ops}), "--graph", "--arch", "sm_90a", KIMECTL_CACHE="cache"
    )
    for words in (
        "3 launches in each call, and 1 fold",
        "Read in place, with no launch: same = x",
        "no output needs them: spare",
        "launch 2: h\n  fuses a, b\n",
        "stored because the linear of y reads its operands from memory",
    ):
        assert words in done.stdout
    assert not (tmp_path / "cache").exists()


def test_json_follows_the_architecture_and_can_hold_the_passes(cli, write_spec):
    case = FUSED["qkv in int4"]
    for arch in ("sm_90a", "sm_80"):
        done = cli("inspect", write_spec(**case.document), "--graph", "--json", "--passes", "--arch", arch)
        (graph,) = json.loads(done.stdout)["graphs"]
        assert [launch["line"] for launch in graph["launches"]] == case.launches_on(arch)
        assert graph["passes"]["merge"].endswith("return q, k, v")


def test_passes_that_change_nothing_say_so(cli, write_spec):
    done = cli("inspect", write_spec(**FUSED["swiglu, one op a line"].document), "--graph", "--passes")
    assert "# after fuse\n" in done.stdout and "# after merge: no change" in done.stdout


@pytest.mark.parametrize("name", ["format-1", "format-1-folds", "format-1-quantized"])
def test_an_old_plan_shows_its_own_launches(cli, name):
    (graph, *_) = json.loads(cli("inspect", GOLDEN / f"{name}.kime", "--graph", "--json").stdout)["graphs"]
    (bucket, *_) = json.loads(cli("inspect", GOLDEN / f"{name}.kime", "--json").stdout)["buckets"]
    assert [launch["line"] for launch in graph["launches"]] == [step["line"] for step in bucket["steps"]]


@pytest.mark.parametrize("name", ["resnet50", "bert-ffn"])
def test_no_boxes_of_the_picture_overlap(name):
    graph = explain_spec(load_spec(PLANS / f"{name}.yaml"), DEFAULT_TARGET)
    boxes = []
    for group in ElementTree.fromstring(draw(name, graph)).findall("{*}g"):
        x, y = map(int, group.get("transform").removeprefix("translate(").removesuffix(")").split())
        boxes.append((x, y, int(group[0].get("height"))))
    assert len(boxes) == 1 + len(graph.inputs) + len(graph.folds) + len(graph.launches)
    boxes.sort()
    for (x, y, height), (next_x, next_y, _) in itertools.pairwise(boxes):
        assert x < next_x or y + height < next_y


def test_a_name_stays_text_and_a_picture_replaces_only_a_picture(cli, write_spec, tmp_path):
    name = "</title><script>&"
    spec = write_spec(**FUSED["attention"].document, name=name)
    for _ in range(2):
        assert cli("inspect", spec, "--graph", "-o", "graph.svg").stdout == "wrote graph.svg\n"
    picture = ElementTree.parse(tmp_path / "graph.svg").getroot()
    assert picture.find("{*}title").text.startswith(name) and picture.find(".//{*}script") is None
    (tmp_path / "logo.svg").write_text("<svg/>")
    for words, message in (
        (("--graph", "-o", "logo.svg"), "would be lost"),
        (("--graph", "-o", "graph.png"), "end its name in .svg"),
        (("-o", "graph.svg"), "go with --graph"),
        (("--graph", "--ptx", "y"), "cannot go with"),
    ):
        done = cli("inspect", spec, *words)
        assert done.returncode == 2 and message in done.stderr
    assert (tmp_path / "logo.svg").read_text() == "<svg/>"
