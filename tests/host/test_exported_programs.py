"""What an exported program brings besides its ops: names, dims, buffers and refusals."""

import collections

import pytest

import kimectl
from kimectl.importers.traced.graph import Traced
from kimectl.importers.traced.writer import write_spec
from kimectl.runtime.call import check_conditions
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from tests.exported_cases import check, exported, imported, nn, randn, torch
from tests.imported_checks import assert_close, results

graphs = pytest.importorskip("kimectl.importers.exported.graphs")
Pair = collections.namedtuple("Pair", "low high")
Dim = torch.export.Dim


def names(tensors):
    return [each.name for each in tensors]


def test_inputs_and_outputs_have_the_models_names():
    class Named(nn.Module):
        def forward(self, X, parts, times=2, *, extra):
            return {"sum": X + parts[0] * times, "nothing": None, "ends": Pair(parts[1], extra["a"] + 1)}

    inputs = randn(2), [randn(2), randn(3)], 3
    text = kimectl.spec_text(torch.export.export(Named(), inputs, {"extra": {"a": randn(4)}}))
    assert "inputs:\n  X: [2]\n  parts_0: [2]\n  parts_1: [3]\n  extra_a: [4]\n" in text
    assert "name: Named\n" in text or "name: model\n" in text
    assert text.endswith("outputs: [sum, ends_low, ends_high]\n")
    assert names(check(lambda x: (x, x + 1, x + 1), randn(2)).spec.outputs) == [
        "output_0",
        "output_1",
        "output_2",
    ]


def test_dynamic_axes_keep_their_names_and_ranges():
    shapes = [{0: Dim("images", max=16), 1: Dim("frames", min=40, max=1000)}]
    program = torch.export.export(nn.ReLU(), (randn(2, 50),), dynamic_shapes=shapes)
    assert "images: [1, 8, 16]\n  frames: [128, 512, 1000]\n" in kimectl.spec_text(program)
    assert "images: [4]\n  frames: [64, 99]\n" in kimectl.spec_text(
        program, dims={"images": 4, "frames": "64,99"}
    )
    with pytest.raises(kimectl.InputError, match="holds for 'images' from 1 to 16, so it cannot be 17"):
        kimectl.spec_text(program, dims={"images": [17]})


def test_a_written_spec_refuses_sizes_that_it_was_not_judged_for(tmp_path):
    class Early(nn.Module):
        def forward(self, x):
            return x * (torch.arange(x.shape[1]) < 600)

    shapes, path = [{0: Dim("batch"), 1: Dim("length", min=40)}], tmp_path / "early.yaml"
    path.write_text(kimectl.spec_text(torch.export.export(Early(), (randn(2, 50),), dynamic_shapes=shapes)))
    spec = load_spec(path, {"batch": [4096], "length": [64]})
    for sizes in ([64, 1024], 1024, [32, 64]):
        with pytest.raises(kimectl.InputError, match="holds for 'length' from 40 to 512, so it cannot be"):
            load_spec(path, {"length": sizes})
    check_conditions("early", spec.conditions, {"batch": 1, "length": 40})
    with pytest.raises(kimectl.InputError, match="only for length from 40 up"):
        check_conditions("early", check_spec(spec.document, "stored").conditions, {"batch": 1, "length": 39})


def test_an_axis_that_must_be_fixed_says_so():
    axes = [{0: Dim("batch"), 2: 2 * Dim("half", min=2, max=32)}]
    program = torch.export.export(nn.Conv1d(2, 2, 3), (randn(2, 2, 8),), dynamic_shapes=axes)
    with pytest.raises(kimectl.InputError, match="give half one size"):
        kimectl.spec_text(program)
    assert "[batch, 2, 12]" in kimectl.spec_text(program, dims={"half": 6})


def test_one_error_lists_every_unsupported_op_with_its_place():
    class Sorter(nn.Module):
        def forward(self, x):
            return x.sort().values + x.cummax(0).values

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Sorter(), Sorter()

        def forward(self, x):
            return self.second(self.first(x).relu()).nonzero()

    with pytest.raises(kimectl.InputError) as refused:
        imported(Model(), randn(3, 4))
    text = str(refused.value)
    assert text.startswith("Model, from torch.export has 5 ops that kimectl cannot run:")
    assert all(f"aten.{op}: a spec has no such op" in text for op in ("sort", "cummax", "nonzero"))
    assert "at sort in test_exported_programs.py:" in text and "(first); sort_1 in " in text


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls[0] += 1
        return x * 2


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Counter(), "a write to the buffer 'calls'"),
        (nn.ReLU(inplace=True), "a write to the input 'input'"),
        (nn.Dropout(), r"call the module's eval\(\)"),
        (nn.BatchNorm1d(4), r"call the module's eval\(\)"),
    ],
)
def test_training_and_lasting_writes_are_refused_by_name(module, message):
    with pytest.raises(kimectl.InputError, match=message):
        kimectl.spec_text(torch.export.export(module, (randn(3, 4),)))


def test_what_is_no_exported_program_gets_advice(tmp_path):
    with pytest.raises(kimectl.InputError, match=r"unpickles it.*torch\.export\.load"):
        kimectl.compile(tmp_path / "model.pt2")
    with pytest.raises(kimectl.InputError, match="must be exported first"):
        kimectl.compile(nn.ReLU())
    with pytest.raises(kimectl.InputError, match="takes an exported program or an ONNX file"):
        kimectl.spec_text({"dtype": "f32", "inputs": {"x": [1]}, "ops": {"y": "x"}})
    with pytest.raises(kimectl.InputError, match="holds no plain values"):
        imported(nn.Linear(2, 2, device="meta"), randn(1, 2).to("meta")).values()


def test_a_plain_graph_is_judged_node_by_node_and_takes_weights_among_its_inputs():
    from torch.fx.experimental.proxy_tensor import make_fx

    def partly(x, w):
        values, places = torch.max_pool1d_with_indices((x @ w.T).relu(), 2)
        return values.sort().values + 1, places

    x, w = randn(3, 8), randn(4, 8)
    whole = make_fx(partly, graphs.decompositions(), "symbolic")(x, w)
    assert {
        str(node.target).partition(" of ")[0] for node in graphs.refusals(whole, {"length": 8, "w_1_0": 4})
    } == {
        "aten.max_pool2d_with_indices.default",
        "aten.sort.default",
        "<built-in function getitem>",
    }
    part = make_fx(lambda x, w: ((x @ w.T).relu(),), tracing_mode="fake")(x, w)
    reader = graphs.Reader(traced := Traced("graph"))
    traced.output("output_0", *reader.run(part, [reader.input("x_1", x), reader.weight("layer.weight", w)]))
    found = write_spec(traced)
    assert not graphs.refusals(part) and [each.source for each in found.spec.weights] == ["layer.weight"]
    assert_close(results(found, {"x_1": x})["output_0"], (x @ w.T).relu())


def test_a_loaded_program_names_its_axes_by_their_places(tmp_path):
    torch.export.save(exported(nn.Linear(4, 4), randn(2, 3, 4), dynamic=True), tmp_path / "model.pt2")
    assert "[batch, length, 4]" in kimectl.spec_text(torch.export.load(tmp_path / "model.pt2"))
