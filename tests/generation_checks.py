"""What the tests of generating share."""

import numpy as np


def prompts_of(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(256, size=length).tolist() for length in lengths]


def greedy(model, prompt, count):
    """transformers' new ids, with no stop token."""
    import torch

    ids = torch.tensor([prompt])
    found = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=[-1]
    )
    return found[0, len(prompt) :].tolist()
