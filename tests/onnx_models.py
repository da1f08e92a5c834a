"""Small ONNX models, from ONNX's own text form and from PyTorch's two exporters."""

import logging
import warnings

import numpy as np
import onnx

import kimectl
from tests.model_folders import plan_of

PUBLISHED = "Xenova/all-MiniLM-L6-v2"


def onnx_model(graph, tensors=None, path=None, opset=21, functions=""):
    """`graph` is the text after the graph's name, and `tensors` are its initializers."""
    opsets = f'["" : {opset}, "com.microsoft" : 1, "local" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> model {graph} {functions}")
    for name, values in (tensors or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    if path is None:
        return model
    onnx.save(model, path)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def on_cpu(path, dtype=None, weights=None, **dims):
    """The model's plan, with no kernels, loaded for the reference."""
    return kimectl.load(plan_of(path, dtype, weights, **dims), "cpu")


def by_onnxruntime(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def exported(module, inputs, path, dynamo, axes=("batch",)):
    """`inputs` are by the names of forward's parameters, and `axes` names the first axes of each."""
    import torch

    dynamic = {name: dict(enumerate(axes)) for name in inputs}
    options = {"dynamic_shapes": dynamic, "verbose": False} if dynamo else {"dynamic_axes": dynamic}
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            arguments = module.eval(), tuple(inputs.values()), path
            torch.onnx.export(*arguments, input_names=[*inputs], output_names=["y"], dynamo=dynamo, **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def published_minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download(PUBLISHED, "onnx/model.onnx")


def padded_batch(lengths, length, vocabulary=20000, types=True):
    mask = (np.arange(length) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(length).integers(1, vocabulary, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": 0 * ids} if types else {})


_ENCODER = """
(int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, length, 64] y)
<float one = {{1}}, float lowest = {{-3.4028235e38}}, float root = {{5.656854}}, int64[2] middle = {{1, 2}},
 int64[4] apart = {{0, 0, 2, 32}}, int64[3] joined = {{0, 0, 64}}>
{{
    x = Gather(table, input_ids)
    m = Unsqueeze(attention_mask, middle)  f = Cast<to = 1>(m)
    hidden = Sub(one, f)  bias = Mul(hidden, lowest)
    q = MatMul(x, {0})  q4 = Reshape(q, apart)  qt = Transpose<perm = [0, 2, 1, 3]>(q4)
    k = MatMul(x, {1})  k4 = Reshape(k, apart)  kt = Transpose<perm = [0, 2, 3, 1]>(k4)
    v = MatMul(x, {2})  v4 = Reshape(v, apart)  vt = Transpose<perm = [0, 2, 1, 3]>(v4)
    s = MatMul(qt, kt)  scaled = Div(s, root)  masked = Add(scaled, bias)  p = Softmax(masked)
    a = MatMul(p, vt)  at = Transpose<perm = [0, 2, 1, 3]>(a)  o = Reshape(at, joined)
    sum = Add(o, x)  y = LayerNormalization(sum, gain, shift)
}}
"""


def encoder_model(path, seed=0):
    """One layer of attention. Each seed gives other values, and gives the made-up names to other matrices."""
    names = [f"val_{(index + seed) % 3}" for index in range(3)]
    tensors = {name: normal(64, 64, seed=3 * seed + index) / 8 for index, name in enumerate(names)}
    tensors |= {"table": normal(100, 64, seed=seed), "gain": normal(64, seed=seed), "shift": normal(64)}
    return onnx_model(_ENCODER.format(*names), tensors, path)
