import pytest

from tests.gpu.serving_plans import MIXED, MLP, assert_right, compiled, inputs, on_gpu, weights

pytest_plugins = ["tests.gpu.serving_fixtures"]


@pytest.fixture
def module(mlp):
    from kimectl.torch import PlanModule

    return PlanModule(mlp)


def test_inputs_may_be_strided_or_misaligned(torch, module):
    x = on_gpu(inputs(MLP, 12))["x"]
    y = module(x)
    assert_right(MLP, y, {"x": x})
    assert torch.equal(module(x.T.contiguous().T), y)
    assert torch.equal(module(torch.cat([x[0, :1], x.view(-1)])[1:].view(12, 256)), y)


def test_a_path_is_loaded_and_refitted_from_a_models_state_dict(tmp_path):
    from kimectl.torch import PlanModule

    compiled(MIXED).save(tmp_path / "mixed.kime")
    module, given = PlanModule(tmp_path / "mixed.kime"), on_gpu(inputs(MIXED, 9))
    state = on_gpu({f"layers.{seed}.w": weights(MIXED, seed)["w"] for seed in range(3)})
    module.refit(state, prefix="layers.2.")
    assert_right(MIXED, module(given["x"], skip=given["skip"]), given, weights(MIXED, 2))


def test_a_cuda_graph_holds_it_and_follows_a_refit(torch, module):
    x, graph = on_gpu(inputs(MLP, 12))["x"].T.contiguous().T, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module(x)
    module.load_state_dict(on_gpu(weights(MLP, 1)))
    x.neg_()
    graph.replay()
    assert_right(MLP, y, {"x": x}, weights(MLP, 1))


def test_torch_compile_holds_it_at_any_size_and_in_its_cuda_graphs(torch, module):
    import torch._inductor.config

    with torch.no_grad(), torch._inductor.config.patch(compile_threads=1):
        dynamic = torch.compile(module, fullgraph=True, dynamic=True)
        for tokens in (3, 50, 200):
            given = on_gpu(inputs(MLP, tokens))
            assert_right(MLP, dynamic(given["x"]), given)

        before = module.plan.memory.plans
        graphed = torch.compile(lambda x: module(x), fullgraph=True, mode="reduce-overhead")
        for seed in range(4):  # a warm-up, a capture and two replays
            given = on_gpu(inputs(MLP, 20, seed))
            module.refit(on_gpu(weights(MLP, seed)))
            assert_right(MLP, graphed(given["x"]), given, weights(MLP, seed))
    # One arena for the stream of the warm-up, and one that shows that the call was captured.
    assert module.plan.memory.plans - before >= 2 * compiled(MLP).programs[0].buckets[1].arena_bytes
