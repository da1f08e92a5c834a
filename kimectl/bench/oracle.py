"""A spec's random tensors at one size, and the right value of each of its lines, on the device.

The reference comes from plain kernels in f64 that use no tensor core, no TMA and no packed weights.
"""

from collections.abc import Mapping

from kimectl.bench.samples import distributions, tensor_seed
from kimectl.bench.station import Station
from kimectl.families.table import ranked_choices
from kimectl.families.task import Dims
from kimectl.plan.model import Values
from kimectl.plan.weights import row_chunks
from kimectl.planner.kernels import build_all
from kimectl.planner.lower import lower_exactly
from kimectl.runtime.resources import DeviceMemory, upload
from kimectl.sizes import evaluate, round_up
from kimectl.spec.model import Spec


class Oracle:
    """`values` are real weights, to use in place of random ones."""

    def __init__(
        self,
        station: Station,
        spec: Spec,
        dims: Dims,
        values: Mapping[str, Values] | None = None,
        seed: int = 0,
    ) -> None:
        self.station, self.spec, self.dims = station, spec, dims
        lowered, target = lower_exactly(spec), station.gpu.target
        self.tensors = lowered.tensors
        self.sizes = {name: evaluate(stored.bytes, dims) for name, stored in self.tensors.items()}
        self._memory = DeviceMemory(sum(round_up(size, 256) for size in self.sizes.values()), "the reference")
        self.addresses, address = {}, self._memory.address
        for name, size in self.sizes.items():
            self.addresses[name] = address
            address += round_up(size, 256)

        for name, distribution in distributions(spec).items():
            dtype = self.tensors[name].dtype
            count = self.sizes[name] // dtype.bytes
            station.fill(self.addresses[name], dtype, count, distribution, tensor_seed(name, seed))
        for weight in spec.weights:
            for start, stop in row_chunks(weight) if values and weight.name in values else ():
                assert values
                offset = start * weight.columns * weight.dtype.bytes
                upload(
                    self.addresses[weight.name] + offset,
                    values[weight.name].rows(start, stop),
                    station.stream.handle,
                )

        recipes = [
            ranked_choices(task, dims, target)[0].recipe(task, target)
            for task in lowered.folds + lowered.tasks
        ]
        for built in build_all([(recipe, dims) for recipe in recipes]):
            station.code.add(built.kernel)
            station.code.launcher(built.launch, dims)(self.addresses, station.stream.handle)
        station.stream.synchronize()
