"""A spec's random tensors at one size, and the right value of each of its lines, on the device.

The reference comes from plain kernels in f64 that use no tensor core, no TMA and no packed weights.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from kimectl.bench.samples import distributions, random_array, tensor_seed
from kimectl.bench.station import Station
from kimectl.dtypes import Array
from kimectl.families.table import Choice, ranked_choices
from kimectl.families.task import Dims, Task
from kimectl.plan.model import Values
from kimectl.plan.small_form import dequantize
from kimectl.plan.values import ArrayValues, QuantizedValues, quantization_error, row_chunks
from kimectl.planner.kernels import build_all
from kimectl.planner.lower import Lowered, lower_exactly
from kimectl.runtime.resources import DeviceMemory, download, upload
from kimectl.runtime.weights import DeviceValues
from kimectl.sizes import evaluate, round_up
from kimectl.spec.model import Spec
from kimectl.targets import Target
from kimectl.tensors import Tensor, Weight

_CHUNK_BYTES = 1 << 20


def reference_choices(lowered: Lowered, dims: Dims, target: Target) -> list[tuple[Task, Choice]]:
    return [(task, ranked_choices(task, dims, target)[0]) for task in lowered.folds + lowered.tasks]


class Oracle:
    """`values` are real weights, to use in place of random ones.

    It has the scratch tensors of a plan for the target `planned`, which by default is the GPU's best.
    """

    def __init__(
        self,
        station: Station,
        spec: Spec,
        dims: Dims,
        values: Mapping[str, Values] | None = None,
        seed: int = 0,
        planned: Target | None = None,
    ) -> None:
        self.station, self.spec, self.dims = station, spec, dims
        target = station.gpu.target
        lowered = lower_exactly(spec, planned or target)
        self.tensors = lowered.tensors
        self.sizes = {name: evaluate(stored.bytes, dims) for name, stored in self.tensors.items()}
        self._memory = DeviceMemory(sum(round_up(size, 256) for size in self.sizes.values()), "the reference")
        self.addresses, address = {}, self._memory.address
        for name, size in self.sizes.items():
            self.addresses[name] = address
            address += round_up(size, 256)

        for name, distribution in distributions(spec).items():
            stored, address = self.tensors[name], self.addresses[name]
            if distribution.routed is None:
                count = self.sizes[name] // stored.dtype.bytes
                station.fill(address, stored.dtype, count, distribution, tensor_seed(name, seed))
            else:
                ends = random_array(Tensor(name, stored.shape, stored.dtype), distribution, dims, seed)
                upload(address, ends, station.stream.handle)
        # What a plan's slots are packed from.
        self.sources = {
            weight: self._load(weight, (values or {}).get(weight.name)) for weight in spec.weights
        }
        errors = [error for error in map(quantization_error, self.sources.values()) if error is not None]
        self.quantization_error = max(errors, default=None)

        recipes = [choice.recipe(task, target) for task, choice in reference_choices(lowered, dims, target)]
        for built in build_all([(recipe, dims) for recipe in recipes]):
            station.code.add(built.kernel)
            station.code.launcher(built.launch, dims)(self.addresses, station.stream.handle)
        station.stream.synchronize()

    def _load(self, weight: Weight, values: Values | None) -> Values | DeviceValues:
        """Gives the reference a weight's value, which for a quantised one is the host's dequantised one."""
        address, stream = self.addresses[weight.name], self.station.stream.handle
        if weight.quantization and not values:
            random = np.empty((weight.rows, weight.columns), weight.dtype.numpy)
            download(random, address, stream)
            values = _quantized(weight, random)
        if values:
            chunks = list(row_chunks(weight, _CHUNK_BYTES))
            parts: Iterator[Array] = (values.rows(*chunk) for chunk in chunks)
            with ThreadPoolExecutor() as pool:
                parts = pool.map(partial(dequantize, weight), parts) if weight.quantization else parts
                for (start, _), rows in zip(chunks, parts, strict=True):
                    upload(address + start * weight.columns * weight.dtype.bytes, rows, stream)
        return (
            values if values and weight.quantization else DeviceValues(address, weight.dtype, weight.columns)
        )


def _quantized(weight: Weight, given: Array) -> Values:
    lazy = QuantizedValues(weight, ArrayValues(replace(weight, quantization=None), lambda: given))
    with ThreadPoolExecutor() as pool:
        small = np.concatenate(
            list(pool.map(lambda chunk: lazy.rows(*chunk), row_chunks(weight, _CHUNK_BYTES)))
        )
    return ArrayValues(weight.held, lambda: small, error=lazy.error)
