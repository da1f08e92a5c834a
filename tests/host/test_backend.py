"""`torch.compile(model, backend="kimectl")` on CPU tensors, whose plans run the NumPy reference."""

import copy
import gc
import logging
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import kimectl

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from kimectl.torch import backend, compile_report  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:kimectl has no kernels for the CPU")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=backend, dynamic=dynamic, options=options)


def same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=True)
    assert "a call of its plan failed" not in str(compile_report())  # or PyTorch would have given both


def names(ops):
    return [op.name.removeprefix("aten.") for op in ops]


def builds():
    return [build.sizes for plan in compile_report().plans for build in plan.builds]


def assert_whole():
    report = compile_report()
    assert report.plans and all(plan.builds and not plan.failures for plan in report.plans), report
    assert not report.in_pytorch, report


def ops_of_pytorch(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name.removeprefix("aten::") for event in profile.events()}


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.5), nn.Linear(16, 8)).eval()


def convnet():
    return nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)).eval()


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["kimectl"]
    assert EntryPoint("kimectl", target, "torch_dynamo_backends").load() is backend


def test_a_model_runs_in_one_plan_and_the_cpu_is_said_once_to_be_slow():
    model, x = mlp(), torch.randn(2, 3, 8)
    fast = compiled(model)
    with pytest.warns(UserWarning, match="NumPy reference.*far slower") as caught:
        first, second, _ = fast(x), fast(-x), fast(x[0])
    assert sum("NumPy" in str(each.message) for each in caught) == 1
    same((first, second), (model(x), model(-x)))
    assert_whole()
    assert "addmm" in ops_of_pytorch(lambda: model(x)) - ops_of_pytorch(lambda: fast(x))


def test_what_a_spec_lacks_stays_in_pytorch_and_is_reported_with_its_place(caplog):
    class Sorting(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            hidden = self.first(x).relu()
            ranked, order = hidden.sort()
            return self.last(ranked) + hidden, order[:, 0]

    model, x = Sorting(), torch.randn(3, 8)
    with caplog.at_level(logging.INFO, "kimectl"):
        same(compiled(model)(x), model(x))
    report, line = compile_report(), Sorting.forward.__code__.co_firstlineno
    assert [names(plan.ops) for plan in report.plans] == [["addmm", "relu"], ["addmm", "add"]]
    (left,) = report.in_pytorch
    assert (left.name, left.place) == ("aten.sort", f"test_backend.py:{line + 2}")
    assert report.plans[1].ops[0].place == f"test_backend.py:{line + 3} (last)"
    assert "linear(" in report.plans[0].builds[0].spec
    assert f"in PyTorch: aten.sort\n    because {left.why}\n    at {left.place}" in str(report)
    assert "4 ops in 2 plans, 1 in PyTorch" in caplog.text


@pytest.mark.parametrize(("options", "planned"), [({}, []), ({"min_ops": 2}, ["sin", "add"])])
def test_a_tiny_run_stays_in_pytorch(options, planned):
    x = torch.randn(4)
    same(compiled(lambda x: x.sin() + 1, **options)(x), x.sin() + 1)
    assert names(compile_report().in_plans) == planned
    assert ("gains nothing" in str(compile_report())) != bool(planned)


def test_writes_to_inputs_and_buffers_happen_and_views_stay_views():
    class Writing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x, alias):
            y = self.layer(x)
            before = y * 2
            y[:, :4].mul_(3)
            x[1].add_(y[0])
            self.total += y.sum(0)
            return y, y.t(), x[1:], before + alias, x

    model, x = Writing(), torch.randn(3, 8)
    twin, twins_x, fast = copy.deepcopy(model), x.clone(), compiled(model)
    for _ in range(2):
        results = fast(x, x[1])
        same((results, x, model.total), (twin(twins_x, twins_x[1]), twins_x, twin.total))
    assert results[0].data_ptr() == results[1].data_ptr()
    assert results[2].data_ptr() == x[1].data_ptr() and results[4] is x
    assert "addmm" in names(compile_report().in_plans)


def test_random_ops_draw_what_they_would_in_pytorch():
    def noisy(x, w):
        late = torch.bernoulli((x @ w).sigmoid())
        return (late + torch.randn(3, 8)) @ w

    x, w = torch.randn(3, 8), torch.randn(8, 8)
    results = []
    for function in (compiled(noisy), noisy):
        torch.manual_seed(1)
        results.append((function(x, w), function(x, w)))
    same(*results)
    assert len(compile_report().plans) == 2


def test_graph_breaks_other_values_and_sizes_that_depend_on_values():
    def broken(x, w, label):
        y = (x @ w).t().contiguous()
        torch._dynamo.graph_break()
        rows = y.view(-1, 2)
        kept = rows[rows[:, 0] > 0]
        return {"kept": kept @ w[:2], "sum": (y.t() @ w).sum().item(), label: None, "rows": y.shape[0]}

    x, w = torch.randn(3, 8), torch.randn(8, 8)
    expected = broken(x, w, "none")
    same(compiled(broken)(x, w, "none"), expected)
    assert len(compile_report().graphs) > 1
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        same(compiled(broken)(x, w, "none"), expected)
    assert names(compile_report().in_plans).count("mm") == 2
    assert "a size depends on a tensor's values" in str(compile_report())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images_keep_their_layout(layout):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = convnet(), nn.Conv2d(8, 2, 1)

        def forward(self, x):
            pooled = functional.adaptive_avg_pool2d(y := self.body(x), 1)
            return y, self.head(pooled)

    model, x = Pooled().eval().to(memory_format=layout), torch.randn(2, 4, 5, 6).to(memory_format=layout)
    same(compiled(model)(x), model(x))
    assert_whole()
    assert len(compile_report().plans) == 1


def test_inputs_may_have_any_strides():
    model, base = mlp(), torch.randn(8, 17)
    fast = compiled(model, dynamic=False)
    for x in (base[:, :8].contiguous().t(), base[:, 1::2], base[:1, :8].expand(8, 8), base[:0, :8]):
        same(fast(x), model(x))
    assert len(builds()) == 3


def test_autocast_gives_pytorchs_dtypes_with_attention_whole():
    def attend(x, w, bias):
        q = functional.linear(x, w).view(2, 5, 2, 8).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(q, q, x.view(2, 2, 5, 8), attn_mask=bias)
        return mixed, mixed.transpose(1, 2).reshape(2, 5, 16) + x

    given, fast = (torch.randn(2, 5, 16), torch.randn(16, 16) / 4, torch.randn(5, 5)), compiled(attend)
    with torch.autocast("cpu", torch.bfloat16):
        same(results := fast(*given), attend(*given), tolerance=0.03)
    assert [each.dtype for each in results] == [torch.bfloat16, torch.float32]
    same(fast(*given), attend(*given))
    assert_whole()
    assert names(compile_report().in_plans).count("scaled_dot_product_attention") == 2


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_torchs_own_transformer_layers_are_taken_apart(norm_first, activation):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, activation, batch_first=True, norm_first=norm_first)
    for each in layer.eval().parameters():
        each.normal_(std=0.3)
    x, causal = torch.randn(2, 5, 16), nn.Transformer.generate_square_subsequent_mask(5)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])

    def calls(x):
        plain, _ = layer.self_attn(x, x, x, need_weights=False)
        masked, weights = layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)
        whole = layer(x, causal) if norm_first else layer(x, src_key_padding_mask=padding)
        return whole, plain.contiguous(), masked.contiguous(), weights  # Dynamo's own strides differ

    same(compiled(calls)(x), calls(x))
    assert_whole()


def test_a_hash_of_integers_wraps_round_as_in_pytorch():
    def hashed(ids, table):
        return table[(ids * 1_000_003 + 7) % 5] @ table.T

    ids, table = torch.tensor([2**50, 2**45 + 1, 3]), torch.randn(5, 8)
    same(compiled(hashed)(ids, table), hashed(ids, table))
    assert names(compile_report().in_pytorch) == ["mul", "add", "remainder"]


def test_the_largest_i64_comes_out_whole():
    def marked(x):
        return (x @ x.T).argmax(1).masked_fill(x[:, 0] > 0, 2**63 - 1)

    x = torch.randn(8, 8)
    assert torch.equal(compiled(marked)(x), marked(x))
    assert "mm" in names(compile_report().in_plans)


def _step(model):
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    torch.optim.AdamW(model.parameters(), lr=0.1).step()


def _new_data(model):
    for _ in range(2):  # the second may lie where the original did
        model[0].weight.data = torch.randn_like(model[0].weight)


def _new_statistics(model):
    model.train()(torch.randn(4, 4, 5, 5) + 3)
    model.eval()


COUNTED = {
    "an optimiser's step": _step,
    "load_state_dict": lambda model: model.load_state_dict(convnet().state_dict()),
    "assigned tensors": lambda model: model.load_state_dict(convnet().state_dict(), assign=True),
    "new data": _new_data,
    "a new parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.randn(8))),
    "a round trip through bf16": lambda model: model.bfloat16().float(),
    "new statistics": _new_statistics,
}
UNCOUNTED = {
    "data.copy_": lambda model: model[0].weight.data.copy_(torch.randn(8, 4, 3, 3)),
    "data.mul_": lambda model: model[1].weight.data.mul_(2),
    "NumPy": lambda model: model[0].bias.detach().numpy().fill(1),
}


@pytest.mark.parametrize("freeze", [False, True])
def test_results_follow_changes_to_the_parameters_with_no_new_build(freeze):
    model, x = convnet(), torch.randn(2, 4, 5, 5)
    fast = compiled(model, freeze=freeze)
    before = fast(x)
    for name, change in (COUNTED if freeze else COUNTED | UNCOUNTED).items():
        change(model)
        expected = model(x)
        assert not torch.allclose(before, expected, 1e-4, 1e-4), name
        same(before := fast(x), expected)
    assert_whole()
    (plan,) = compile_report().plans
    assert ["weights:" in build.spec for build in plan.builds] == [freeze]
    same(fast.double()(x.double()), model(x.double()), tolerance=1e-10)


def test_a_frozen_plan_misses_a_write_through_data_until_a_version_is_counted():
    model, x = mlp(), torch.randn(3, 8)
    before = (fast := compiled(model, freeze=True))(x)
    model[0].weight.data.mul_(2)
    same(fast(x), before)
    torch.autograd.graph.increment_version(model[0].weight)
    same(fast(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_layers_that_share_a_graph_keep_their_own_parameters(freeze):
    def loaded_plans():
        return sum(issubclass(type(each), kimectl.LoadedPlan) for each in gc.get_objects())

    layers, x = nn.Sequential(mlp(), mlp(), mlp()), torch.randn(3, 8)
    expected = layers(x)
    fast = nn.Sequential(*(compiled(each, freeze=freeze) for each in layers))
    same((fast(x), fast(x)), (expected, expected))
    assert len(builds()) == 1
    if freeze:
        before = loaded_plans()
        layers[2][0].weight = None
        assert loaded_plans() == before - 1


@pytest.mark.parametrize("freeze", [False, True])
def test_parameters_made_in_inference_mode_are_followed_too(freeze):
    with torch.inference_mode():
        model, x = mlp(), torch.randn(3, 8)
        before = (fast := compiled(model, freeze=freeze))(x)
        model[3].bias.add_(1)
        same(fast(x), before + 1)
    assert_whole()


def test_with_gradients_all_runs_in_pytorch_and_the_user_is_told_once():
    model, x = mlp(), torch.randn(3, 8)
    fast = compiled(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"gradients.*torch\.no_grad") as caught:
        found = [torch.autograd.grad(each(x).square().sum(), model.parameters()) for each in (fast, model)]
        fast(x[0])
    same(*found, tolerance=0)
    assert sum("no_grad" in str(each.message) for each in caught) == 1
    assert not compile_report().plans and "all in PyTorch, since it records gradients" in str(
        compile_report()
    )
    same(fast(x), model(x))
    assert len(builds()) == 1


def test_a_model_that_needs_no_gradients_runs_in_plans_without_no_grad():
    model, x = mlp(), torch.randn(3, 8)
    with torch.enable_grad():
        same(compiled(copy.deepcopy(model).requires_grad_(False))(x), model(x))
        assert not compiled(torch.no_grad()(lambda x: model(x)))(x).requires_grad
    assert_whole()


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.Dropout2d(0.5), nn.BatchNorm2d(8)], ids=repr)
def test_a_module_in_training_mode_runs_in_pytorch(layer):
    model, x = nn.Sequential(nn.Conv2d(4, 8, 1), layer), torch.randn(2, 4, 3, 3)
    twin, results = copy.deepcopy(model), []
    with pytest.warns(UserWarning, match=r"training mode.*eval\(\)"):
        for each in (compiled(model), twin):
            torch.manual_seed(1)
            results.append(each(x))
    same((results[0], model.state_dict()), (results[1], twin.state_dict()), tolerance=0)
    assert not compile_report().plans


def test_dynamic_sizes_get_buckets_and_a_bounded_number_of_builds():
    model = mlp()
    fast = compiled(model, max_builds=3)
    for rows in (3, 5, 8, 100, 40, 9, 2):
        same(fast(x := torch.randn(2, rows, 8)), model(x))
    assert builds() == ["", "length up to 8", "length up to 128", "length up to 16"]
    assert_whole()
    same(fast(x := torch.randn(2, 129, 8)), model(x))
    assert len(builds()) == 4 and "more than max_builds = 3" in str(compile_report())


def test_a_size_that_a_plan_needs_fixed_gets_a_build_of_its_own():
    layer = nn.Conv2d(4, 8, 3)
    fast = compiled(lambda x, n: layer(x).flatten(2)[..., :n], dynamic=True)
    for batch, side, n in ((2, 6, 3), (3, 6, 5), (2, 7, 3)):
        same(fast(x := torch.randn(batch, 4, side, side), n), layer(x).flatten(2)[..., :n])
    assert builds() == ["batch up to 8, axis 2 = 6", "batch up to 8, axis 2 = 7"]


def test_dynamic_sizes_pass_between_plans_and_pytorch():
    def split(x, w):
        y = functional.linear(x, w)
        ranked = y.flatten(0, 1).sort(0).values
        return functional.linear(ranked, w).view(*x.shape)[:, 1:] * 2, y[:, 1:].shape[1]

    fast, w = compiled(split, dynamic=True), nn.Parameter(torch.randn(8, 8))
    for shape in ((2, 5), (3, 4), (4, 7)):
        same(fast(x := torch.randn(*shape, 8), w), split(x, w))
    assert [len(plan.builds) for plan in compile_report().plans] == [1, 1]


def test_a_caches_lengths_share_a_dim_for_as_long_as_they_are_equal():
    def step(x, caches):
        grown = [[torch.cat([each, x], 2) for each in pair] for pair in caches]
        return sum(functional.scaled_dot_product_attention(x, *pair) for pair in grown), grown

    fast, x = compiled(step), torch.randn(1, 2, 1, 8)
    for lengths in ((2, 2), (3, 3), (8, 8), (9, 9), (4, 6)):
        caches = [[torch.randn(1, 2, length, 8) for _ in "kv"] for length in lengths]
        same(fast(x, caches), step(x, caches))
    assert builds() == ["", "axis 2 up to 8", "axis 2 up to 16", "axis 2 up to 8, axis 2 up to 8"]


def test_a_number_is_a_constant_until_it_changes():
    x, w = torch.randn(3, 8), torch.randn(8, 8)
    fast = compiled(lambda x, scale: (x @ w) * scale)
    for scale in (0.5, 0.5, 2.0, 3.0, 0.5):
        same(fast(x, torch.tensor(scale)), (x @ w) * scale)
    assert ["0.5" in build.spec for build in compile_report().plans[0].builds] == [True, False]
    for scale in (0.25, 0.75, 1.5):
        same(fast(x, scale), (x @ w) * scale)


def test_a_run_that_cannot_be_built_stays_in_pytorch(caplog):
    def table(x):
        return (torch.arange(8.0).sin() * 2).cos().sort().values + x  # a plan needs an input

    fast, x = compiled(table), torch.randn(8)
    same((fast(x), fast(x)), (table(x), table(x)))
    assert not compile_report().plans
    assert compile_report().in_pytorch[-1].why.startswith("building its plan failed: ")
    assert caplog.text.count("run in PyTorch") == 1


def test_a_fault_of_the_machine_is_an_error_and_the_next_call_builds_again(monkeypatch):
    def lacking(*arguments, **keywords):
        raise kimectl.MachineError("the disk is full")

    model, x = mlp(), torch.randn(3, 8)
    fast = compiled(model)
    with monkeypatch.context() as patch, pytest.raises(kimectl.MachineError, match="disk is full"):
        patch.setattr("kimectl.backend.building.write_spec", lacking)
        fast(x)
    same(fast(x), model(x))
    assert_whole()


def test_a_frozen_matrix_may_be_read_in_both_directions():
    table, ids = nn.Embedding(6, 8), torch.tensor([1, 5])
    fast = compiled(tied := lambda ids: table(ids) @ table.weight.T @ table.weight, freeze=True)
    for _ in range(2):
        same(fast(ids), tied(ids))
        table.weight.mul_(0.5)
    assert_whole()


def test_a_bad_id_raises_what_pytorch_raises():
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8))
    same((fast := compiled(model))(ids := torch.tensor([1, 4])), model(ids))
    with pytest.raises(IndexError):
        fast(ids + 1)


def test_a_tensor_subclass_keeps_its_graph_in_pytorch():
    class Tagged(torch.Tensor):
        pass

    model, x = mlp(), torch.randn(3, 8).as_subclass(Tagged)
    result = compiled(model)(x)
    assert type(result) is Tagged
    same(result, model(x))
    assert "an input is a Tagged" in str(compile_report())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"freez": True}}, "no option 'freez'; did you mean 'freeze'"),
        ({"options": {"tune": 1}}, "tune takes True or False"),
        ({"options": {"max_builds": 0}}, "max_builds takes a whole number from 1 up"),
        ({"options": {"arch": "sm_12"}}, "sm_12"),
        ({"mode": "fastest"}, "no mode 'fastest'"),
    ],
)
def test_bad_options_are_refused(settings, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(mlp(), backend=backend, **settings)(torch.randn(3, 8))


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_pytorchs_modes_are_taken(mode):
    model, x = mlp(), torch.randn(3, 8)
    same(torch.compile(model, backend=backend, mode=mode)(x), model(x))
    assert_whole()


def test_with_an_architecture_kernels_are_compiled_and_a_missing_lock_is_reported(tmp_path):
    model, x = nn.Linear(64, 64).bfloat16(), torch.randn(3, 64).bfloat16()
    same(compiled(model, arch="sm_90a", lock=tmp_path)(x), model(x), tolerance=0.02)
    (build,) = compile_report().plans[0].builds
    assert build.launches == 1 and f"there is no {tmp_path}" in build.warnings[0]
