"""Whatever is passed to a public function, it works or raises a KimeError."""

from contextlib import suppress

import numpy as np
import pytest

import kimectl

SOURCE = 'extern "C" __global__ void fill(float* data, int count) {}'
WRONG = (
    3,
    -1,
    3.5,
    True,
    None,
    "3",
    b"3",
    ["A"],
    [3],
    (None,),
    {3: 4},
    {"t": "x"},
    {1},
    object(),
    np.ones(2),
)
OPTIONS = ("standard", "optimization", "max_registers", "load_caching", "fast_math", "link_time_optimization")


@pytest.fixture
def spec(write_spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_spec(
        dtype="f32", dims={"t": [4]}, inputs={"x": ["t", 8]}, weights={"w": [8]}, ops={"y": "x * w"}
    )


@pytest.fixture
def loaded(spec):
    plan = kimectl.load(kimectl.compile(spec), "cpu")
    plan.refit({"w": np.ones(8, np.float32)})
    return plan


def try_each(call):
    refused = len(WRONG)
    for value in WRONG:
        with suppress(kimectl.KimeError):
            call(value)
            refused -= 1
    assert refused > len(WRONG) // 2


@pytest.mark.parametrize("name", ["weights", "arch", "dims", "tune", "lock", "gpu", "progress", "warn"])
def test_compile(spec, name):
    try_each(lambda value: kimectl.compile(spec, **{name: 1 if value is True else value}))


@pytest.mark.parametrize("name", ["function", "arch", "defines", "include_dirs", "flags", "config", *OPTIONS])
def test_compile_kernel(name):
    try_each(lambda value: kimectl.compile_kernel(SOURCE, **{name: value}))


def test_a_loaded_plan(loaded):
    x = np.ones((2, 8), np.float32)
    for call in (loaded, loaded.refit, loaded.save, lambda value: loaded(x, out=value)):
        try_each(call)
    try_each(lambda value: loaded.refit({"w": x[0]}, partial=value))
    try_each(lambda value: loaded.warm(t=value))
    loaded.warm(t=np.int64(3))


def test_the_message_names_the_parameter_and_what_it_takes(loaded):
    with pytest.raises(kimectl.InputError, match="t takes a whole number, not '3'"):
        loaded.warm(t="3")
    with pytest.raises(kimectl.InputError, match=r"defines takes a dict by name, not \['A'\]"):
        kimectl.compile_kernel(SOURCE, defines=["A"])
    with pytest.raises(kimectl.InputError, match="function takes a string, not 3"):
        kimectl.compile_kernel(SOURCE, function=3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["meta", "sparse_coo", "sparse_csr", "nested", "lazily negated"])
def test_a_tensor_without_plain_values_is_refused_by_name(loaded, kind):
    torch = pytest.importorskip("torch")
    dense = torch.ones(2, 8)
    tensor = {
        "meta": lambda: dense.to("meta"),
        "sparse_coo": dense.to_sparse,
        "sparse_csr": dense.to_sparse_csr,
        "nested": lambda: torch.nested.nested_tensor(list(dense)),
        "lazily negated": lambda: torch.complex(dense, dense).conj().imag,
    }[kind]()
    with pytest.raises(kimectl.InputError, match=f"'x' is a {kind} tensor"):
        loaded(x=tensor)
    with pytest.raises(kimectl.InputError, match=f"'y' is a {kind} tensor"):
        loaded(x=dense, out=tensor)
    with pytest.raises(kimectl.InputError, match=f"the weight 'w' is a {kind} tensor"):
        loaded.refit({"w": tensor})
