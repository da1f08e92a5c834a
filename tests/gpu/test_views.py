"""Strided and offset views give the bits of their dense copies."""

import pytest

from tests.gpu.serving_plans import MLP, assert_right, captured, compiled, inputs, loaded, on_gpu, poisoned

pytest_plugins = ["tests.gpu.serving_fixtures"]

PRODUCT = """
dtype: f16
dims: {tokens: [16, 256]}
inputs: {x: [tokens, 256]}
weights: {w: [256, 256]}
ops: {y: "linear(x, w)"}
"""
# Each takes a view of [rows, 256] from a large matrix.
VIEWS = {
    "columns": lambda room, rows: room[:rows, 256:512],
    "every other row": lambda room, rows: room[: 2 * rows : 2, :256],
    "odd pitch": lambda room, rows: room.view(-1)[: 258 * rows].view(rows, 258)[:, :256],
    "pitch of 8 bytes": lambda room, rows: room.view(-1)[: 260 * rows].view(rows, 260)[:, :256],
    "offset": lambda room, rows: room.view(-1)[1 : 1 + 256 * rows].view(rows, 256),
    "transposed": lambda room, rows: room[:256, :rows].T,
    "every other column": lambda room, rows: room[:rows, :512:2],
    "three axes": lambda room, rows: room.view(4, 192, 768)[:2, : rows // 2, 8:264],
}


@pytest.mark.parametrize("spec", [PRODUCT, MLP, MLP + "device_sizes: true"], ids=["product", "mlp", "movers"])
def test_views_of_inputs_and_outputs(torch, spec):
    with loaded(spec) as plan:
        for rows in (6, 200, 38):
            given = on_gpu(inputs(spec, rows))
            assert_right(spec, wanted := plan(given), given)
            for kind, take in VIEWS.items():
                rooms = [torch.full((768, 768), torch.nan, dtype=torch.float16, device="cuda") for _ in "xy"]
                x, y = (take(room, rows) for room in rooms)
                x.copy_(given["x"].view(x.shape))
                assert torch.equal(plan(x=x), wanted.view(x.shape)), kind
                for _ in range(4):  # plainly, and then from a graph
                    y.fill_(torch.nan)
                    assert plan(x=x, out=y) is y and torch.equal(y, wanted.view(y.shape)), kind
                assert rooms[1].isnan().sum() == rooms[1].numel() - y.numel(), kind


def test_tma_reads_a_products_rows_in_place(torch):
    x = on_gpu(inputs(PRODUCT, 200))["x"]
    with loaded(PRODUCT) as plan:
        wanted = plan(x=x)
        for copies in (2, 3):
            assert torch.equal(plan(x=x.repeat(1, copies)[:, -256:]), wanted)
        assert plan.memory.plans == compiled(PRODUCT).programs[0].buckets[1].arena_bytes == 0
        assert torch.equal(plan(x=x[:1].expand(200, 256)), wanted[:1].expand(200, 256))
        assert plan.memory.plans >= x.nbytes


def test_an_input_and_an_output_may_be_columns_of_one_matrix_even_in_a_graph(torch, mlp):
    given = on_gpu(inputs(MLP, 50))
    both = torch.cat([given["x"], poisoned(MLP, 50)["y"]], 1)
    graph = captured(lambda: mlp(x=both[:, :256], out=both[:, 256:]))
    graph.replay()
    assert torch.equal(both, torch.cat([given["x"], mlp(given)], 1))


def test_bytes_are_copied_at_any_address(torch):
    spec = "{dtype: f16, dims: {t: [64]}, inputs: {x: {shape: [t, 7], dtype: i8}}, ops: {y: 'cast(x, f16)'}}"
    x = torch.randint(-99, 99, (40, 11), dtype=torch.int8, device="cuda")[3:, 1:8]
    with loaded(spec) as plan:
        assert torch.equal(plan(x=x), x.half())
