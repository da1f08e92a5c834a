"""What this GPU can do at best, for the roofline."""

from kimectl.bench.oracle import Oracle
from kimectl.bench.report import Ceilings
from kimectl.bench.samples import Distribution
from kimectl.bench.station import Station
from kimectl.bench.subject import Subject
from kimectl.bench.timing import Replay, Timer
from kimectl.dtypes import DType
from kimectl.errors import CheckError
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.draft import Draft
from kimectl.planner.lower import lower
from kimectl.runtime.resources import DeviceMemory
from kimectl.spec.product import product_spec

_READ_BYTES = 2 << 30
# On 132 multiprocessors this is whole waves of large tiles.
_PRODUCT = (4224, 4096, 8192)


def measure_ceilings(station: Station) -> Ceilings:
    """A plain read and a large product, in bursts too short for a power limit to lower the clocks."""
    timer = Timer(station)
    size = min(_READ_BYTES, station.gpu.memory_bytes // 8) // 16 * 16
    with DeviceMemory(size, "measuring bandwidth") as memory:
        station.fill(memory.address, DType.F32, size // 4, Distribution(), 0)
        reading = Replay(lambda: station.read_through(memory.address, size), 1)
        read_microseconds = min(timer.sample(reading, 2) for _ in range(3))
    spec = product_spec(*_PRODUCT)
    draft = Draft(spec, lower(spec, station.gpu.target), station.gpu.target)
    draft.choose_by_model()
    subject = Subject(assemble_plan(spec, [draft], {}), Oracle(station, spec, {}), rotation_bytes=0)
    if fault := subject.verify().fault:
        raise CheckError(f"the product that measures the ceiling: {fault}")
    multiplying = subject.replay()
    microseconds = min(timer.sample(multiplying, 1) for _ in range(3))
    return Ceilings(subject.flops / microseconds / 1e6, size / read_microseconds / 1e6)
