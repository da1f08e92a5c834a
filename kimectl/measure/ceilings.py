"""What this GPU can do at best, for the roofline."""

from kimectl.base.dtypes import DType
from kimectl.base.errors import CheckError
from kimectl.measure.method import Ceilings
from kimectl.measure.timing import Replay, Timer, plan_replay
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.spec.product import product_spec
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.samples import Distribution
from kimectl.verify.tools import DeviceTools

_READ_BYTES = 2 << 30
# On 132 multiprocessors this is whole waves of large tiles.
_PRODUCT = (4224, 4096, 8192)


def measure_ceilings(tools: DeviceTools) -> Ceilings:
    """A plain read and a large product, in bursts too short for a power limit to lower the clocks."""
    timer = Timer(tools)
    size = min(_READ_BYTES, tools.gpu.memory_bytes // 8) // 16 * 16
    with DeviceMemory(size, "measuring bandwidth") as memory:
        tools.fill(memory.address, DType.F32, size // 4, Distribution(), 0)
        reading = Replay(lambda: tools.read_through(memory.address, size), 1)
        read_microseconds = min(timer.sample(reading, 2) for _ in range(3))
    spec = product_spec(*_PRODUCT)
    selection = Selection(spec, lower(spec, tools.gpu.target), tools.gpu.target)
    selection.choose_by_model()
    tested = PlanUnderTest(
        assemble_plan(spec, [selection], {}), DeviceReference(tools, spec, {}), rotation_bytes=0
    )
    if fault := tested.verify().fault:
        raise CheckError(f"the product that measures the ceiling: {fault}")
    multiplying = plan_replay(tested)
    microseconds = min(timer.sample(multiplying, 1) for _ in range(3))
    return Ceilings(tested.flops / microseconds / 1e6, size / read_microseconds / 1e6)
