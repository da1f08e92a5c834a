"""Which launches a convolution becomes, and how its weights are held."""

import pytest

import kimectl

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
        (72, [72, 1, 3, 3], "groups=72", ["direct"], "dense"),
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


def test_another_target_convolves_directly_and_says_so(write_spec):
    spec = write_spec(inputs={"x": [2, 12, 12, 64]}, weights={"w": [8, 64, 3, 3]}, ops={"y": "conv2d(x, w)"})
    warnings = []
    assert families(kimectl.compile(spec, arch="sm_80", warn=warnings.append)) == ["direct"]
    assert len(warnings) == 1 and "no tensor-core kernel for this bf16 conv2d on sm_80" in warnings[0]
