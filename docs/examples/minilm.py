"""Runs every feed-forward block of a BERT model on one plan, and checks the result against the original.

    python docs/examples/minilm.py [MODEL] [--device cpu]

It needs torch and transformers.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import kimectl
from kimectl.torch import PlanModule

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "One set of kernels serves every layer.",
    "The weights are swapped in place, and nothing is compiled again.",
    "A cat sleeps on the warm roof.",
    "How many tokens fit in the smallest bucket?",
]
# Of any token's hidden state. Both models round to f16 in every layer, but not at the same places.
TOLERANCE = 0.01


def compile_block(config) -> kimectl.Plan:
    """A stripped plan. Its `from:` names are those inside one layer."""
    spec = {
        "name": "bert-ffn",
        "dtype": "f16",
        "dims": {"tokens": [128, 4096], "hidden": config.hidden_size, "inner": config.intermediate_size},
        "inputs": {"x": ["tokens", "hidden"]},
        "weights": {
            "w1": {"shape": ["inner", "hidden"], "from": "intermediate.dense.weight"},
            "b1": {"shape": ["inner"], "from": "intermediate.dense.bias"},
            "w2": {"shape": ["hidden", "inner"], "from": "output.dense.weight"},
            "b2": {"shape": ["hidden"], "from": "output.dense.bias"},
            "gamma": {"shape": ["hidden"], "from": "output.LayerNorm.weight"},
            "beta": {"shape": ["hidden"], "from": "output.LayerNorm.bias"},
        },
        "ops": {
            "h": "gelu(linear(x, w1) + b1)",
            "s": "linear(h, w2) + b2 + x",
            "y": f"layer_norm(s, gamma, beta, eps={config.layer_norm_eps})",
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ffn.yaml")
        path.write_text(json.dumps(spec))  # JSON is YAML
        return kimectl.compile(path)


class Finished(torch.nn.Module):
    """A BERT layer computes `output(intermediate(x), x)`. The plan does the work of both."""

    def forward(self, result, residual):
        return result


def replace_blocks(model, plan: kimectl.Plan) -> None:
    weights = model.state_dict()
    for index, layer in enumerate(model.encoder.layer):
        layer.intermediate, layer.output = PlanModule(plan, model.device), Finished()
        layer.intermediate.refit(weights, prefix=f"encoder.layer.{index}.")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL, help="a BERT model's name or folder")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for the NumPy reference")
    options = parser.parse_args(arguments)

    model = AutoModel.from_pretrained(options.model, dtype=torch.float16).to(options.device).eval()
    if model.config.model_type != "bert" or model.config.hidden_act != "gelu":
        parser.error(f"{options.model} is not a BERT model with GELU")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(options.device)

    @torch.inference_mode()
    def hidden_states():
        return model(**batch).last_hidden_state[batch["attention_mask"].bool()].double()

    original = hidden_states()
    replace_blocks(model, compile_block(model.config))
    error = ((hidden_states() - original).norm(dim=1) / original.norm(dim=1)).max().item()
    same = error <= TOLERANCE
    print(
        f"{len(model.encoder.layer)} blocks on one plan, on {options.device}: the worst of {len(original)} "
        f"tokens has a relative error of {error:.2g}, and {TOLERANCE} is allowed: {'ok' if same else 'WRONG'}"
    )
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
