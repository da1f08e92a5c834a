"""ONNX files as people have them: with external data, in a hub's cache, damaged, or asking for too much."""

import os
import pickle
import random
import time
import tracemalloc

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from kimectl import InputError  # noqa: E402
from kimectl.build.sources import read_source  # noqa: E402
from tests.onnx_models import encoder_model, normal, on_cpu, onnx_model  # noqa: E402

PRODUCT = "(float[2, 8] x) => (float[2, 4] y) { y = MatMul(x, w) }"
X, W = normal(2, 8), normal(8, 4)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 128\n"


def with_external_data(folder, location="model.data", **fields):
    """Its data starts at an odd offset in `model.data`, whatever the model says."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.data").write_bytes(b"odd" + W.tobytes())
    model = onnx_model(PRODUCT, {"w": W})
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ({"location": location, "offset": 3, "length": W.nbytes} | fields).items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_multiplies(path):
    np.testing.assert_allclose(on_cpu(path)(x=X), X @ W, rtol=1e-5)


def test_external_data_is_read_beside_the_model_and_below_it(tmp_path):
    assert_multiplies(with_external_data(tmp_path))
    (tmp_path / "weights").mkdir()
    path = with_external_data(tmp_path, "weights/w")
    (tmp_path / "model.data").rename(tmp_path / "weights/w")
    assert_multiplies(path)


def test_the_hubs_cache_links_every_file_out_of_its_folder(tmp_path):
    snapshot, blobs = tmp_path / "snapshots/main/onnx", tmp_path / "blobs"
    path = with_external_data(snapshot)
    blobs.mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../../blobs/{number}")
    assert_multiplies(path)


@pytest.mark.parametrize(
    "location", ["../secret", "{root}/secret", "a/../../secret", "link", "up/secret", "a\0"]
)
def test_external_data_outside_the_folder_is_refused(location, tmp_path):
    (tmp_path / "secret").write_bytes(b"odd" + W.tobytes())
    path = with_external_data(tmp_path / "model", location.format(root=tmp_path))
    (path.parent / "link").symlink_to("../secret")
    (path.parent / "up").symlink_to("..")
    with pytest.raises(InputError, match="outside its folder"):
        on_cpu(path)
    with pytest.raises(InputError, match="outside its folder"):
        on_cpu(with_external_data(tmp_path / "good")).refit(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"offset": 4}, "has 131 bytes, but model.onnx puts 'w' at bytes 4 to 132"),
        ({"offset": 2**70}, "cut short"),
        ({"offset": -1}, "cut short|not a valid ONNX model"),
        ({"offset": "three"}, "not a valid ONNX model"),
        ({"length": 64}, "'w' takes 128 bytes, but its external data has 64"),
        ({"location": "absent"}, "absent, which holds the weights of model.onnx, is missing"),
        ({"location": "."}, "is a folder"),
        ({"location": "pointer"}, "pointer is a Git LFS pointer"),
        ({"location": "pipe"}, "not a regular file"),
    ],
)
def test_bad_external_data_is_named(fields, message, tmp_path):
    path = with_external_data(tmp_path, **fields)
    (tmp_path / "pointer").write_bytes(POINTER)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=message):
        on_cpu(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html>", "it is a web page"),
        (pickle.dumps({"w": 1}), "it is a pickle checkpoint"),
        (b"some text", "damaged or cut short|no graph"),
        (onnx_model(PRODUCT, {"w": W}).SerializeToString()[:-70], "damaged or cut short"),
        (onnx_model(PRODUCT).SerializeToString(), "it reads 'w', which is no input"),
        (
            onnx_model("(float[2] x) => (float[2] y) { a = Add(x, y)  y = Relu(a) }").SerializeToString(),
            "cycle",
        ),
        (onnx_model(PRODUCT, {"w": W}, opset=99).SerializeToString(), "has opset 99"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_model_is_named(content, message, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        on_cpu(path)


def test_any_damage_gives_a_model_or_an_error_of_ours(tmp_path):
    model = onnx.load(path := encoder_model(tmp_path / "model.onnx"))
    whole, refused = model.SerializeToString(), 0
    # Most bytes are weights, whose damage shows nothing.
    places = [*range(whole.index(model.graph.initializer[6].raw_data)), *range(len(whole) - 250, len(whole))]
    for seed in range(int(os.environ.get("KIMECTL_TEST_ONNX_DRAWS", 150))):
        draw, damaged = random.Random(seed), bytearray(whole)
        damaged[draw.choice(places)] = draw.choice([0, 1, 2, 7, 255, draw.randrange(256)])
        path.write_bytes(damaged)
        try:
            read_source(path, print).values()
        except InputError:
            refused += 1
    assert refused > 50


def _doubling(op, count):
    return " ".join(f"v{index + 1} = {op}(v{index}, v{index})" for index in range(count))


_FUNCTIONS = " ".join(
    f'<domain: "local", opset_import: ["" : 21, "local" : 1]> f{index}(a) => (c) '
    f"{{ b = local.f{index + 1}(a)  c = local.f{index + 1}(b) }}"
    for index in range(40)
)
_HUGE = (
    "<int64[2] huge = {1000000, 1000000}, int64[1] long = {2000000000}, int64 zero = {0}, int64 one = {1}>"
)
_ONES = "ConstantOfShape<value = int64[1] {1}>"
BOMBS = {
    "functions": ("y = local.f0(x)", "limit of 200,000 nodes"),
    "a shape of many axes": (f"s = {_ONES}(long)  y = Reshape(x, s)", "limit of 4,096 numbers"),
    "a sum": (f"c = {_ONES}(huge)  r = CumSum(c, zero)  s = ReduceMax(r, zero)  y = Expand(x, s)", "limit"),
    "a range": ("n = Squeeze(long)  r = Range(zero, n, one)  s = ReduceMin(r)  y = Expand(x, s)", "limit"),
    "nonzero": (f"c = {_ONES}(huge)  y = NonZero(c)", "only for small constants"),
    "a window": ("n = Squeeze(long)  y = HannWindow(n)", "only for small constants"),
    "concat": (f"v0 = Identity(long) {_doubling('Concat<axis = 0>', 60)}  y = Reshape(x, v60)", "limit"),
    "sizes": (f"v0 = Shape(x) {_doubling('Mul', 60)}  y = Expand(x, v60)", "cannot run"),
    "resize": ("c = Transpose(x)  y = Resize(x, , , huge)", "must be fixed|65,536"),
    "scatter": (f"c = {_ONES}(huge)  y = ScatterElements(x, c, x)", "limit"),
    "split": (f"c = {_ONES}(long)  s = SplitToSequence(c)  y = SequenceAt(s, one)", "limit of 4,096 tensors"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_cannot_take_much_memory_or_time(name, tmp_path):
    nodes, message = BOMBS[name]
    graph = f"(float[n, 2] x) => (float[] y) {_HUGE} {{ {nodes} }}"
    path = onnx_model(graph, path=tmp_path / "model.onnx", functions=_FUNCTIONS)
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            on_cpu(path)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 20


def test_a_tensor_with_a_shape_and_no_data_is_not_taken_for_zeros(tmp_path):
    model = onnx_model("(float[2, 40000] x) => (float[2, 40000] y) { y = MatMul(x, w) }")
    model.graph.initializer.add(name="w", dims=[40000, 40000], data_type=onnx.TensorProto.FLOAT)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="the data of 'w' does not fill its shape"):
        on_cpu(tmp_path / "model.onnx")


@pytest.mark.parametrize("command", ["compile model.onnx", "compile spec.yaml --weights model.onnx"])
def test_without_the_extra_the_error_names_it(command, cli, tmp_path, write_spec):
    onnx_model(PRODUCT, {"w": W}, tmp_path / "model.onnx")
    write_spec(inputs={"x": [2, 4]}, weights={"w": [8, 4]}, ops={"y": "linear(x, w)"})
    (tmp_path / "onnx_ir.py").write_text("raise ModuleNotFoundError(name='onnx_ir')")  # in its own folder
    done = cli(*command.split())
    assert (done.returncode, "pip install 'kimectl[onnx]'" in done.stderr) == (4, True), done.stderr
