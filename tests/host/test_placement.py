"""Views: which are refused, which are copied, and how TMA reads the others in place."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.base.sizes import evaluate, resolve
from kimectl.base.tensors import Tensor
from kimectl.plan.launch import Launch, MapArgument, Pointer
from kimectl.runtime.arrays import View, dlpack_view
from kimectl.runtime.core.strided import Copy, byte_axes, pitch_name, pitched
from kimectl.runtime.placement import check_placement, place_views


def view(*shape, address=1024, strides=None):
    return View(address, shape, DType.F16, strides, 0)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (view(2, 8, address=1024 + 16), "overlaps 'x'"),
        (view(2, 8, address=1024 - 16), "overlaps 'x'"),
        (view(2, 8, address=1024 - 34, strides=(24, 1)), "overlaps 'x'"),
        (view(2, 8, address=2048, strides=(-512, 1)), "overlaps 'x'"),
        (view(2, 8, address=2048, strides=(0, 1)), "overlaps itself"),
        (view(2, 8, address=2048, strides=(7, 1)), "overlaps itself"),
        (replace(view(2, 8, address=2048), writable=False), "'y' cannot be written"),
    ],
)
def test_a_misplaced_output_is_refused(y, message):
    with pytest.raises(InputError, match=message):
        check_placement({"x": view(2, 8), "y": y}, ["y"])


def test_neighbours_shared_inputs_and_empty_arrays_are_accepted():
    views = {"x": view(2, 8), "same": view(2, 8), "empty": view(0, 8, address=1025)}
    views |= {
        "after": view(1, 8, address=1024 + 32, strides=(99, 1)),
        "before": view(2, 8, address=1024 - 32),
    }
    assert check_placement(views, ["after", "before", "empty"]) is None


def test_columns_of_one_matrix_are_apart():
    views = {name: view(999, 8, address=1024 + 16 * part, strides=(24, 1)) for part, name in enumerate("qkv")}
    assert check_placement(views, ["k", "v"]) is None


@given(st.data())
def test_a_views_axes_walk_its_bytes_in_order(data):
    whole = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
    part = whole[tuple(data.draw(st.slices(size)) for size in whole.shape)]
    part = part.transpose(data.draw(st.permutations(range(3))))
    seen = dlpack_view(part, 0)
    axes = byte_axes(part.shape, [stride // 2 for stride in part.strides], 2)[::-1]
    places = [
        seen.address
        - whole.ctypes.data
        + sum(index * stride for index, (_, stride) in zip(at, axes, strict=True))
        for at in itertools.product(*(range(extent) for extent, _ in axes))
    ]
    assert whole.view(np.uint8).ravel()[places].tobytes() == part.tobytes()


@pytest.mark.parametrize(
    ("x", "in_place", "pitches", "copied"),
    [
        (view(5, 8), True, (), False),
        (view(5, 8, strides=(24, 1)), True, (16, 48), False),
        (view(2, 5, 8, strides=(120, 24, 1)), True, (16, 48), False),
        (view(5, 8, strides=(24, 1)), False, (), True),
        (view(5, 8, strides=(20, 1)), True, (), True),
        (view(5, 8, strides=(24, 1), address=1026), True, (), True),
        (view(5, 8, address=1026), True, (), True),
        (view(5, 8, strides=(0, 1)), True, (), True),
        (view(5, 8, strides=(1, 8)), True, (), True),
        (view(2, 5, 8, strides=(64, 8, 1)), True, (), True),
    ],
)
def test_an_input_is_copied_unless_tma_can_read_it(x, in_place, pitches, copied):
    tensors = [Tensor(name, ("t", 8), DType.F16) for name in "xy"]
    views = {"x": x, "y": view(5, 8, strides=(24, 1))}
    found, copies = place_views(tensors[:1], tensors[1:], views, 1, lambda *_: in_place)
    assert found == pitches and [each.place for each in copies] == [1] * copied + [2]
    assert copies[-1] == Copy(2, ((16, 1), (5, 48)), is_output=True)


def launch_of(*arguments):
    return [Launch("k", (1, 1, 1), (1, 1, 1), arguments)]


def map_of(extents, strides, offset=0):
    return MapArgument("x", 2, extents, strides, (8,) * len(extents), 0, offset=offset)


@pytest.mark.parametrize(
    "argument",
    [
        map_of((32, "t", 1), (64, ("*", ("max", "t", 1), 64))),
        map_of((8, "t", 4), (64, 16)),
        map_of((8, ("-", "t", 1)), (64,), offset=64 + 48),
        map_of((32, 2), (64,), offset=("*", ("-", "t", 2), 64)),
        map_of((32, ("//", "t", 2), 2), (128, 64)),
    ],
)
def test_a_pitched_map_finds_the_same_elements(argument):
    sizes = {"t": 6, pitch_name("x"): 112}

    def places(each):
        steps = (2, *resolve(each.strides, sizes))
        return evaluate(each.offset, sizes) + np.tensordot(steps, np.indices(resolve(each.extents, sizes)), 1)

    ((changed, other),) = (each.arguments for each in pitched(launch_of(argument, Pointer("w")), "x", 64))
    rows, columns = np.divmod(places(argument), 64)
    assert (places(changed) == rows * 112 + columns).all() and other == Pointer("w")


@pytest.mark.parametrize(
    "argument",
    [
        Pointer("x"),
        map_of((64, "t"), (128,)),
        map_of((("*", "t", 32),), ()),
        map_of((16, "t"), (32,)),
        map_of((32, 2), (64,), 16),
    ],
)
def test_no_pitch_serves_a_pointer_or_a_map_that_crosses_rows(argument):
    assert pitched(launch_of(argument), "x", 64) is None
