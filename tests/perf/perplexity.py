"""A decoder's perplexity under each quantisation, on the CPU reference.

python -m tests.perf.perplexity FOLDER [SCHEME ...]

perplexity.txt, ten short passages in different styles, was written for this by a language model.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import kimectl
from kimectl.base.dtypes import Array
from kimectl.base.tensors import SCHEMES
from kimectl.models.language import LanguageModel

TEXT = Path(__file__).with_suffix(".txt")


def log_probabilities(plan: kimectl.Plan) -> tuple[Array, Array]:
    """Of every id at each position but the last, and the ids that do follow."""
    with kimectl.load_model(plan, device="cpu") as model:
        assert isinstance(model, LanguageModel)
        ids = np.array(model.tokenize([TEXT.read_text()]))
        return log_softmax(model(input_ids=ids)["logits"][0, :-1], axis=-1), ids[0, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("schemes", nargs="*", default=sorted(SCHEMES, key=lambda each: -SCHEMES[each][0]))
    options = parser.parse_args()
    print("| `--quantize` | weights | perplexity | KL divergence | same first choice |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for scheme in (None, *options.schemes):
        sizes = {"tokens": [2048], "sequences": [256]}
        plan = kimectl.compile(options.folder, arch="sm_90a", dims=sizes, quantize=scheme)
        found, ids = log_probabilities(plan)
        if scheme is None:
            wanted = found
        perplexity = math.exp(-found[np.arange(len(ids)), ids].mean(dtype=np.float64))
        divergence = (np.exp(wanted) * (wanted - found)).sum(axis=-1).mean(dtype=np.float64)
        same = (found.argmax(axis=-1) == wanted.argmax(axis=-1)).mean()
        megabytes = sum(weight.bytes for weight in plan.weights) / 1e6
        name = f"`{scheme}`" if scheme else "none"
        print(
            f"| {name} | {megabytes:.0f} MB | {perplexity:.2f} | {divergence:.4f} | {same:.1%} |", flush=True
        )


if __name__ == "__main__":
    main()
