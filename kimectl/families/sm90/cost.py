"""A model of a product's time on an H100, in a chain of overlapping launches.

Either the busiest multiprocessor bounds it, or device memory. It takes a smooth maximum of the two, each
with the start and the tail that the next launch cannot hide.
"""

from dataclasses import dataclass

from kimectl.base.sizes import ceil_div
from kimectl.families.costs import late_share, smooth_max
from kimectl.families.sm90.config import HOPPER, ROW_BYTES, Config
from kimectl.families.sm90.settings import takes_turns
from kimectl.families.sm90.space import FEW_ROWS, Problem


@dataclass(frozen=True)
class Machine:
    """In bytes and microseconds, unless named otherwise. tests/perf/cost_model.py fits them."""

    # A step.
    cycles_rate: float = 1_650
    least_step_cycles: float = 86.7
    promotion_cycles: float = 1.23
    load_latency: float = 0.449
    intake_bytes_a_cycle: float = 136
    crowded_intake: float = 0.322
    gathered_cost: float = 0.465
    row_cycles: float = 0.64
    straddling_cycles: float = 2.95
    unaligned_cycles: float = 3.39
    sharpness: float = 2.88
    # A block's tiles.
    crowding: float = 0.295
    cluster_crowding: float = 0.38
    idle_relief: float = 0.218
    shared_tile_cost: float = 0.0301
    tile_start: float = 0.192
    hidden_share: float = 1.08
    pingpong_share: float = 0.577
    l2_rate: float = 571e6
    shared_rate: float = 281e6
    # Writing a tile.
    staged_rate: float = 137_000
    direct_rate: float = 41_200
    swapped_write: float = 3.03
    narrow_piece: float = 0.72
    split_rate: float = 17_000
    # A launch's ends.
    start: float = 1.61
    late_start: float = 0.742
    late_rows: float = 0.0516
    cluster_start: float = 0.0896
    residence: float = 0.754
    burst_rate: float = 9.08e6
    # Device memory.
    memory_rate: float = 3.45e6
    memory_latency: float = 0.0377
    streaming_rate: float = 1.19e6
    piling: float = 1.55
    scattered_memory: float = 0.185
    shared_w_cost: float = 0.198
    drifting_w_cost: float = 0.00342
    idle_memory: float = 0.327
    late_memory: float = 0.0118


H100 = Machine()


def _usable_multiprocessors(cluster: int) -> int:
    """A cluster must fit one group of them. The groups differ from one H100 to the next; these are safe."""
    return HOPPER.multiprocessors if cluster <= 2 else (7 * (16 // cluster) + 8 // cluster) * cluster


class _Estimate:
    def __init__(self, problem: Problem, config: Config, machine: Machine) -> None:
        self.problem, self.shape, self.machine = problem, config, machine
        self.blocks, self.usable = problem.blocks(config), _usable_multiprocessors(config.cluster)
        self.waves, self.slots = ceil_div(self.blocks, self.usable), self.usable * config.resident
        self.late = late_share(self.blocks, self.slots)
        # Blocks that can share a multiprocessor sometimes do, while others idle.
        self.piled = config.resident > 1 and not takes_turns(problem, config)
        self.rows = min(config.tile_m, problem.m)
        self.x_bytes = (
            self.rows * ROW_BYTES * problem.quarters / 4 * (1 + machine.gathered_cost * problem.gathered)
        )
        self.w_bytes = problem.traits.products * config.w_bytes
        self.slabs = 2 * config.sums * config.team // config.width
        self.tile_end = self.epilogue()

    def step_cycles(self) -> float:
        problem, config, machine = self.problem, self.shape, self.machine
        # A narrow wgmma waits for shared memory, which gives 128 bytes a cycle, not for the tensor cores.
        width = config.width / (1 + problem.paired)
        multiply = problem.quarters * self.slabs * max(width / 2, 16 + width / 4)
        least = machine.least_step_cycles
        if problem.traits.promoted:
            least += (multiply / config.team + machine.promotion_cycles * config.sums) / config.resident
        waiting = machine.load_latency * machine.cycles_rate / (config.stages - 1)
        # Two multiprocessors share a path from L2.
        sharing = min(1, max(0, 2 * self.blocks / self.usable - 1))
        intake = (self.x_bytes + self.w_bytes) / machine.intake_bytes_a_cycle
        intake *= 1 + machine.crowded_intake * sharing
        # TMA takes longer over a row that lies across two cache lines, and longer still off a sector.
        row = machine.row_cycles + machine.straddling_cycles * (problem.row_alignment < ROW_BYTES)
        row += machine.unaligned_cycles * (problem.row_alignment < 32)
        issue = (
            self.rows / config.cluster_n * row
            + self.w_bytes / ROW_BYTES / config.cluster_m * machine.row_cycles
        )
        return smooth_max(machine.sharpness, multiply, intake, issue, waiting, least)

    def epilogue(self) -> tuple[float, float, float]:
        """A tile's writing, its arithmetic, and the adding of a split's sums."""
        problem, config, machine = self.problem, self.shape, self.machine
        outputs = config.tile_m * config.tile_n / config.split
        write = problem.traits.output_bytes / (machine.staged_rate if config.staged else machine.direct_rate)
        write *= (
            machine.swapped_write if config.swapped else 1 + machine.narrow_piece * (64 / config.piece - 1)
        )
        write += problem.operand_bytes / (machine.staged_rate if config.fetched else machine.direct_rate)
        sent = 4 * problem.traits.products * outputs * (config.split - 1)
        return (
            write * outputs * self.rows / config.tile_m,
            outputs * problem.operations / 128 / machine.cycles_rate,
            sent / machine.split_rate,
        )

    def ends(self) -> float:
        problem, config, machine = self.problem, self.shape, self.machine
        write, math, combine = self.tile_end
        late = self.late * (machine.late_start + machine.late_rows * (problem.group_rows > FEW_ROWS))
        burst = (
            problem.count
            * problem.m
            * problem.n
            * problem.traits.output_bytes
            / self.waves
            / machine.burst_rate
        )
        start = machine.start + late + machine.cluster_start * (config.cluster > 1)
        return start + (write + math) * (1 + config.pingpong) + combine + burst

    def tiles(self) -> float:
        """On the busiest multiprocessor."""
        config, machine, waves, share = self.shape, self.machine, self.waves, self.blocks / self.usable
        crowding = machine.crowding * (1 + machine.cluster_crowding * (config.cluster > 1))
        # Under the power limit, the others speed up while some idle.
        load = (
            waves
            + crowding * self.piled * min(1, share)
            - min(machine.idle_relief, 1) * (waves - share) * (waves > 1)
        )
        load *= 1 + machine.shared_tile_cost * (waves > 1 and not config.pingpong)
        # Moving bytes takes power, for which the clock gives way.
        moving = (self.x_bytes / config.cluster_n + self.w_bytes / config.cluster_m) / machine.l2_rate
        moving += self.slabs * (64 + config.width) * ROW_BYTES / machine.shared_rate
        write, math, combine = self.tile_end
        if config.pingpong:
            between = machine.pingpong_share * (write + math)
        elif config.resident > 1:
            between = machine.hidden_share * (write + math + combine)
        else:
            between = write * (machine.hidden_share if config.deferred_units else 1) + math + combine
            between += machine.tile_start if config.persistent else machine.late_start
        step = load * self.step_cycles() / machine.cycles_rate + self.blocks * moving
        return ceil_div(self.problem.steps, config.split) * step + (waves - 1) * between

    def memory(self) -> float:
        problem, config, machine, waves = self.problem, self.shape, self.machine, self.waves
        row_tiles = problem.row_tiles(config)
        weights = problem.w_bytes * min(1, row_tiles)
        moving = (weights + problem.memory_bytes) / machine.memory_rate
        # Tiles that read one w drift apart, the more so over several waves.
        sharers = min(1, max(0, row_tiles - config.cluster_m))
        moving *= 1 + sharers * (machine.shared_w_cost + machine.drifting_w_cost * (waves > 1))
        # Launches that take a little over half the GPU stream far more slowly than those just under half.
        filled = self.blocks / self.slots
        moving *= 1 + machine.scattered_memory * (filled >= 0.5) * max(0, 1 - filled) ** 2
        readers = self.blocks / max(1, row_tiles)
        waiting = weights / (min(readers, self.slots) * config.stages * self.w_bytes) * machine.memory_latency
        readers = min(self.usable, readers / (1 + machine.piling * self.piled * (config.resident - 1)))
        return moving + waiting + weights / readers / machine.streaming_rate


def microseconds(problem: Problem, config: Config, machine: Machine = H100) -> float:
    estimate = _Estimate(problem, config, machine)
    ends = estimate.ends()
    memory = estimate.memory() + ends * machine.idle_memory + machine.late_memory * estimate.late
    # A block holds its place from its launch on, so tiny launches follow no faster than places come free.
    queueing = machine.residence * min(0.6, estimate.blocks / estimate.slots)
    return smooth_max(machine.sharpness, estimate.tiles() + ends, memory, queueing)
