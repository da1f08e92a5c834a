"""`torch.compile(model, backend="kimectl")`, on the path that only a GPU takes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from kimectl.torch import backend, compile_report


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(128), nn.Linear(128, 384), nn.Linear(128, 128)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2)) + x


def on_gpu(module):
    return module.to("cuda", torch.float16).eval()


def noise(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0.01, check_stride=True)


def assert_planned(plans=1, left=()):
    report = compile_report()
    assert [op.name for op in report.in_pytorch] == list(left), str(report)
    assert len(report.plans) == plans, str(report)
    assert all(plan.builds and plan.builds[0].launches and not plan.failures for plan in report.plans), str(
        report
    )


def test_dynamic_sizes_new_addresses_and_another_stream():
    fast = torch.compile(block := on_gpu(Block()), backend=backend, dynamic=True)
    given = [noise(*shape, 128) for shape in [(2, 30), (2, 30), (3, 17), (8, 32), (2, 40)]]
    given.append(noise(2 * 30 * 128 + 1)[1:].view(2, 30, 128))  # not aligned
    for actual, x in zip([fast(x) for x in given], given, strict=True):
        assert_close(actual, block(x))
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10_000_000)
        assert_close(fast(-given[0]), block(-given[0]))
    assert_planned(plans=len(compile_report().graphs))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_cuda_graph_holds_it_and_follows_the_parameters(freeze):
    fast = torch.compile(block := on_gpu(Block()), backend=backend, options={"freeze": freeze})
    x, graph = noise(2, 32, 128), torch.cuda.CUDAGraph()
    assert_close(fast(x), block(x))
    with torch.cuda.graph(graph):
        y = fast(x)
    block.load_state_dict(Block().state_dict())
    if freeze:
        fast(x)
    else:
        block.out.weight.data.mul_(2)
    x.neg_()
    graph.replay()
    assert_close(y, block(x))
    other = on_gpu(Block())
    assert_close(torch.compile(other, backend=backend, options={"freeze": freeze})(x), other(x))
    assert_planned()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_under_autocast_keeps_its_layout_and_follows_its_statistics(layout):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(inplace=True))
    model = model.to("cuda", memory_format=layout).eval()
    fast, x = torch.compile(model, backend=backend), noise(2, 64, 14, 14).float().to(memory_format=layout)
    for _ in range(2):
        with torch.autocast("cuda", torch.float16):
            assert_close(fast(x), model(x))
        model[1].running_mean.data.sub_(0.5)
    assert_planned()


def test_plans_alternate_with_pytorch_and_take_numbers_from_the_host():
    def split(x, layer, scale):
        ranked = layer(x[:, :128]).sort().values
        x.mul_(0.5)
        return layer(ranked) * scale

    layer, x = on_gpu(nn.Linear(128, 128)), noise(16, 200)
    fast, twin = torch.compile(split, backend=backend), copy.deepcopy(x)
    for scale in map(torch.tensor, (0.5, 0.5, 2.0, 3.0)):
        assert_close((fast(x, layer, scale), x), (split(twin, layer, scale), twin))
    assert_planned(plans=2, left=["aten.sort"])


def test_tuning_writes_a_lock_that_the_next_build_reads(tmp_path):
    layer, x = on_gpu(nn.Linear(64, 64)), noise(8, 64)
    for tune in (True, False):
        torch.compiler.reset()
        fast = torch.compile(layer, backend=backend, options={"tune": tune, "lock": tmp_path / "locks"})
        assert_close(fast(x), layer(x))
        assert_planned()
    assert len(list(tmp_path.glob("locks/*.lock"))) == 1
    assert not compile_report().plans[0].builds[0].warnings
