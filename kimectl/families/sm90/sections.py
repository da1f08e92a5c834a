"""How a convolution's groups become the sections of kernels/sm90/sections.cuh."""

from dataclasses import dataclass, replace

from kimectl.base.sizes import Size, ceil_div, fixed, round_up
from kimectl.families.codegen.source import KernelSource
from kimectl.families.sm90.config import Config
from kimectl.families.sm90.instruction import wgmma
from kimectl.families.task import Task
from kimectl.families.window import tma_can_walk
from kimectl.ir.operand import TILE_COLUMNS, Operand
from kimectl.plan.launch import MapArgument, Traversal

QUARTER = TILE_COLUMNS // 4  # the channels that one wgmma takes
_MOST_PAIRED_FILTERS = 64  # of a group. A pair is one tile, and wider ones would leave too few


@dataclass(frozen=True)
class Sections:
    count: int = 1
    quarters: int = 4  # of a stage's K, that hold any of a section's channels
    paired: bool = False  # each is two groups
    own_axis: bool = False  # of x's tensor map, which then reads zeros past a section's channels

    def rows_of(self, output: Operand) -> Operand:
        """`output` with a row for each section of each pixel."""
        if self.count == 1:
            return output
        return replace(output, shape=(output.rows, self.count, fixed(output.columns) // self.count))

    def span(self, columns: Size, config: Config) -> int:
        """A section's columns, in whole clusters of tiles."""
        return round_up(fixed(columns) // self.count, config.tile_n * config.cluster_n)

    def output_map(self, whole: MapArgument) -> MapArgument:
        """The map of one matrix, with a plane for each section."""
        if self.count == 1:
            return whole
        columns = fixed(whole.extents[0]) // self.count
        strides = (whole.strides[0], columns * whole.element_bytes)
        return replace(whole, extents=(columns, whole.extents[1], self.count), strides=strides)

    def image_map(self, whole: MapArgument) -> MapArgument:
        """With `own_axis`, the images become one more spatial axis, and the sections take their place."""
        if not (self.own_axis and (walk := whole.im2col)):
            return whole
        channels = fixed(whole.extents[0]) // self.count
        return replace(
            whole,
            extents=(channels, *whole.extents[1:], self.count),
            strides=(*whole.strides, channels * whole.element_bytes),
            im2col=Traversal((*walk.lower, 0), (*walk.upper, 0), (*walk.steps, 1)),
        )

    def filter_map(self, whole: MapArgument) -> MapArgument:
        """The map of a packed filter, with a plane for each section of each block.

        A box is the rows of one square that are multiplied, and has zeros past the section's filters.
        """
        if self.count == 1:
            return whole
        columns, filters, blocks = map(fixed, whole.extents)
        rows, row_bytes = filters // self.count, fixed(whole.strides[0])
        return replace(
            whole,
            extents=(columns, rows, blocks * self.count),
            strides=(row_bytes, rows * row_bytes),
            box=(columns, self.quarters * QUARTER, 1),
        )

    def main_loop(self, code: KernelSource, task: Task, config: Config) -> str:
        """Empty where the usual one serves."""
        if self == UNGROUPED:
            return ""
        dtype, half = task.factors[0].dtype, config.tile_n // 2
        code.include("sm90/sections.cuh")
        code.define(SECTION_SPAN=self.span(task.output.columns, config))
        code.declarations.append(wgmma(dtype, dtype, config))
        if not self.paired:
            return "LoopOver<GroupFactors>{}"
        code.declarations.append(wgmma(dtype, dtype, replace(config, tile_n=half)))
        return f"LoopOver<PairFactors<{half}>>{{}}"


UNGROUPED = Sections()


def pairs_of(groups: int, channels: int, filters: int) -> Sections | None:
    """For a forward convolution with so many channels and filters in a group, if two groups fill a stage."""
    suits = 2 * channels == TILE_COLUMNS and groups % 2 == 0 and filters <= _MOST_PAIRED_FILTERS
    return Sections(groups // 2, paired=True) if suits else None


def sections_of(groups: int, channels: int, walk: Traversal, reach: tuple[int, ...]) -> Sections | None:
    """For groups that each gather so many channels, if TMA can keep them apart.

    A neighbour's channels must never be multiplied, even by zeros, since they may hold an infinity or a NaN.
    """
    if groups == 1:
        return UNGROUPED
    quarters = min(4, ceil_div(channels, QUARTER))
    has_room = len(reach) < 3 and tma_can_walk(walk.lower, walk.upper, (*reach, 0))
    if channels % TILE_COLUMNS and has_room:
        return Sections(groups, quarters, own_axis=True)
    return None if channels % (quarters * QUARTER) else Sections(groups, quarters)
