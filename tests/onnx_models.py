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


def padded_batch(lengths, length):
    """MiniLM's inputs."""
    mask = (np.arange(length) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(length).integers(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
