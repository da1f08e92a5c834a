"""Which launches a convolution becomes, and how its weights are held."""

import pytest

import kimectl
from kimectl.passes.pipeline import lower
from kimectl.spec.load import load_spec
from tests.gpu.convolutions import GEOMETRIES, convolution

pytestmark = pytest.mark.filterwarnings("ignore:.*no tensor-core kernel")


def families(plan):
    kernels = [step.launch.kernel.rpartition("_")[0] for step in plan.programs[0].buckets[0].steps]
    return ["product" if name in ("tile", "stream") else name for name in kernels]


@pytest.mark.parametrize(
    ("channels", "filter_shape", "options", "launches", "layout"),
    [
        (72, [8, 72, 3, 2], "padding=1", ["product"], "filter"),
        (72, [8, 72, 1, 1], "stride=2", ["product"], "filter"),
        (72, [8, 72, 1, 1], "stride=1", ["product"], "tiled"),
        (20, [8, 20, 1, 1], "stride=1", ["pointwise", "product"], "tiled"),
        (70, [8, 70, 3, 3], "stride=1", ["pad_channels", "product"], "filter"),
        (3, [8, 3, 7, 7], "stride=2", ["space_to_depth", "product"], "dense"),
        (72, [8, 72, 3, 3], "stride=9", ["space_to_depth", "product"], "dense"),
        (72, [8, 72, 3, 3], "padding=[129, 0]", ["space_to_depth", "product"], "dense"),
        (72, [72, 1, 3, 3], "groups=72", ["channelwise"], "dense"),
        (72, [144, 1, 3, 3], "groups=72", ["depthwise"], "dense"),
        (72, [72, 1, 11, 11], "groups=72", ["depthwise"], "dense"),
    ],
)
def test_a_convolution_takes_its_route(compile_spec, channels, filter_shape, options, launches, layout):
    plan = compile_spec(
        inputs={"x": [2, 12, 12, channels]},
        weights={"w": filter_shape},
        ops={"y": f"relu(conv2d(x, w, {options}))"},
    )
    assert (families(plan), plan.programs[0].slots[0].layout) == (launches, layout)


def test_a_filter_that_a_gradient_also_reads_is_held_once(compile_spec):
    plan = compile_spec(
        inputs={"x": [2, 12, 12, 64]},
        weights={"w": [64, 64, 3, 3]},
        ops={"y": "conv2d(x, w)", "dx": "conv2d_dgrad(y, w)"},
    )
    assert (len(families(plan)), plan.programs[0].slots[0].layout) == (2, "filter")
    assert plan.programs[0].weight_bytes == 64 * 64 * 9 * 2


def test_a_batch_norm_over_weights_is_folded_out_of_the_call(compile_spec):
    vectors = ("mu", "variance", "gamma", "beta")
    plan = compile_spec(
        inputs={"x": [2, 12, 12, 64]},
        weights={"w": [64, 64, 3, 3]} | {name: [64] for name in vectors},
        ops={"y": f"batch_norm(conv2d(x, w), {', '.join(vectors)})"},
    )
    (program,) = plan.programs
    (step,) = program.buckets[0].steps
    assert [fold.bytes for fold in program.folds] == [256, 256]
    assert set(step.launch.buffers) == {"x", "w", "y", *(fold.name for fold in program.folds)}
    assert program.folds[0].offset >= max(slot.offset + slot.bytes for slot in program.slots)


def test_another_target_takes_a_gradient_directly_and_says_so(write_spec):
    ops = {"y": "conv2d_dgrad(dy, w)"}
    spec = write_spec(inputs={"dy": [2, 12, 12, 8]}, weights={"w": [8, 64, 3, 3]}, ops=ops)
    warnings = []
    assert families(kimectl.compile(spec, arch="sm_80", warn=warnings.append)) == ["direct"]
    assert len(warnings) == 1 and "no tensor-core kernel for this bf16 conv2d_dgrad on sm_80" in warnings[0]


def lowered(write_spec, document):
    return lower(load_spec(write_spec(**document)))


@pytest.mark.parametrize(
    ("name", "folds", "ops"),
    [
        ("1x1", 0, "conv2d conv2d_dgrad wgrad_parts sum_parts"),
        ("3x3 at stride 2", 0, "repack_filter conv2d conv2d_dgrad wgrad_parts sum_parts"),
        ("odd channels", 2, "pad_channels conv2d pad_channels conv2d_dgrad wgrad_parts sum_parts"),
        ("stem of patches", 1, "space_to_depth conv2d wgrad_parts sum_parts"),
    ],
)
def test_the_directions_of_a_convolution_share_their_copies(write_spec, name, folds, ops):
    found = lowered(write_spec, GEOMETRIES[name])
    assert (len(found.folds), " ".join(task.op.name if task.op else "" for task in found.tasks)) == (
        folds,
        ops,
    )


def test_a_stem_is_read_as_overlapping_strips_of_one_copy(write_spec):
    stem = convolution((224, 224), 3, 64, 7, stride=2, padding=3, planar=True, outputs=["y"])
    copy, product = lowered(write_spec, stem).tasks
    x, (w,) = product.factors
    assert (list(copy.reads), copy.output.shape) == (["x"], ("n", 115, 115, 16))
    assert (x.buffer, x.shape, x.strides) == (copy.name, ("n", 115, 112, 64), (211600, 1840, 16))
    assert (w.shape, w.layout, w.role) == ((64, 64, 4, 1), "filter", "fold")


def test_a_weight_that_needs_repacking_is_repacked_at_load(write_spec):
    found = lowered(write_spec, convolution((7, 7), 512, 510, 3, outputs=["dx"]))
    assert [task.op.name for task in found.folds] == ["repack_filter"]


def test_a_quantised_filter_is_held_only_in_its_small_form(write_spec):
    weights = {"w": {"shape": [8, 64, 128], "quantize": "int8"}}
    document = {"inputs": {"x": [2, 200, 64]}, "weights": weights, "ops": {"y": "conv1d(x, w)"}}
    assert not lowered(write_spec, document).folds


@pytest.mark.parametrize(
    ("side", "channels", "filters", "taps", "shape"),
    [
        (56, 64, 64, 3, (26, 64, 576)),
        (56, 256, 64, 1, (66, 64, 256)),
        (7, 512, 512, 3, (1, 512, 4608)),
        (7, 72, 20, 1, (5, 24, 128)),
    ],
)
def test_the_parts_of_a_weight_gradient_fill_the_gpu(write_spec, side, channels, filters, taps, shape):
    document = convolution((side, side), channels, filters, taps, padding=taps // 2, batch=32, outputs=["dw"])
    assert lowered(write_spec, document).tasks[-2].output.shape == shape


def test_inspect_names_each_correction(compile_spec, cli, tmp_path):
    document = convolution((9, 8), 70, 8, 3, held="inputs", planar=True, outputs=["y"])
    compile_spec(**document).save(tmp_path / "plan.kime")
    launches = cli("inspect", "plan.kime").stdout.partition("Bucket")[2]
    assert all(name in launches for name in ("channels_last", "pad_channels", "repack_filter"))
