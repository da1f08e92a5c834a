"""Fixtures of the runtime's tests. Each plan is freshly loaded, with the weights of seed 0."""

import pytest

from tests.gpu.serving_plans import MIXED, MLP, loaded


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def mlp():
    with loaded(MLP) as plan:
        yield plan


@pytest.fixture
def mixed():
    with loaded(MIXED) as plan:
        yield plan
