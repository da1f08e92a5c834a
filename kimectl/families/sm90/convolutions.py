"""The work of a convolution and of its gradients, as products whose operands TMA gathers."""

import math

from kimectl.base.sizes import Size, ceil_div, combine
from kimectl.families.codegen.source import KernelSource
from kimectl.families.sm90.config import ROW_BYTES, Config
from kimectl.families.sm90.mapping import GemmMapping, Wiring, at_least_one, matrix_map, tail_rows
from kimectl.families.sm90.products import squares, weights
from kimectl.families.sm90.sections import UNGROUPED, Sections, pairs_of, sections_of
from kimectl.families.task import Task
from kimectl.families.window import Geometry, geometry, groups_suit_products, image_strides, tma_can_walk
from kimectl.ir import ops
from kimectl.ir.operand import TILE_COLUMNS, Operand
from kimectl.plan.launch import MapArgument, Traversal

_MOST_PHASES = 512


def _image_map(
    code: KernelSource, x: Operand, walk: Traversal, pixels: Size, sections: Sections = UNGROUPED
) -> str:
    extents = tuple(map(at_least_one, x.shape[::-1]))
    strides = tuple(combine("*", stride, 2) for stride in image_strides(x)[::-1])
    whole = MapArgument(x.buffer, 2, extents, strides, (TILE_COLUMNS, pixels), ROW_BYTES, walk)
    return code.tensor_map(sections.image_map(whole))


def _tailed(
    code: KernelSource, x: Operand, walk: Traversal, rows: Size, config: Config, sections: Sections
) -> str:
    maps = (_image_map(code, x, walk, pixels, sections) for pixels in tail_rows(rows, config))
    return f"{{{', '.join(maps)}}}"


def _windows(image: Geometry) -> Traversal:
    lower, upper = image.corners
    return Traversal(lower[::-1], upper[::-1], image.window.stride[::-1])


def _declare(
    code: KernelSource, image: Geometry, header: str, sections: Sections = UNGROUPED, backward: bool = False
) -> None:
    channels, filters = image.channels // sections.count, image.filters // sections.count
    code.include(header)
    code.declarations.append(image.declaration)
    code.define(
        AXES=len(image.sizes),
        CHANNELS=channels,
        FILTERS=filters,
        SECTION_PITCH=filters if backward else channels,
        SECTION_AXIS=sections.own_axis,
        SECTION_QUARTERS=sections.quarters,
    )


def _forward(task: Task, image: Geometry) -> GemmMapping | None:
    x, (w,) = task.factors
    rows, steps = task.output.rows, combine("cdiv", w.columns, TILE_COLUMNS)
    groups, walk = image.window.groups, _windows(image)
    sections = pairs_of(groups, *image.group) or sections_of(groups, image.group[0], walk, image.reach)
    if not (sections and image.fits_tma and w.layout == "filter"):
        return None

    def wire(code: KernelSource, config: Config) -> Wiring:
        _declare(code, image, "sm90/im2col.cuh", sections)
        windows = f"Windows{{{_tailed(code, x, walk, rows, config, sections)}}}"
        filters = weights(code, [w], config, image.filters // sections.count if sections.count > 1 else None)
        return Wiring(
            windows, filters, f"Single{{{code.integer(steps)}}}", sections.main_loop(code, task, config)
        )

    return GemmMapping(rows, steps, wire, sections=sections)


def _data_gradient(task: Task, image: Geometry) -> GemmMapping | None:
    """kernels/sm90/dgrad.cuh explains the phases."""
    (dy, (w,)), window = task.factors, image.window
    axes = list(zip(window.stride, window.padding, image.reach, strict=True))
    positions = tuple(map(ceil_div, image.sizes, window.stride))
    least = tuple(ceil_div(padding - reach, stride) for stride, padding, reach in axes)
    most = tuple((stride - 1 + padding) // stride for stride, padding, _ in axes)
    upper = tuple(
        low + count - size for low, count, size in zip(least, positions, image.outputs, strict=True)
    )
    reach, phases = tuple(high - low for low, high in zip(least, most, strict=True)), math.prod(window.stride)
    if not tma_can_walk(least, upper, reach) or phases > _MOST_PHASES or w.layout != "filter":
        return None
    rows = combine("*", dy.shape[0], math.prod(positions))
    walk = Traversal(least[::-1], upper[::-1], (1,) * len(axes))
    sections = sections_of(window.groups, image.group[1], walk, reach)
    if not sections:
        return None

    def wire(code: KernelSource, config: Config) -> Wiring:
        _declare(code, image, "sm90/dgrad.cuh", sections, backward=True)
        start = ", ".join(map(str, (0,) * (4 - len(least)) + least))
        whole = matrix_map(w, 64, depth=config.tile_n // config.cluster_m // 64)
        filters = code.tensor_map(sections.filter_map(whole))
        gradients = f"Gradients{{{_tailed(code, dy, walk, rows, config, sections)}, {{{start}}}}}"
        return Wiring(
            gradients, f"FilterSquares{{{filters}}}", "Phases{}", sections.main_loop(code, task, config)
        )

    steps = ceil_div(math.prod(window.taps) * ceil_div(image.group[1], TILE_COLUMNS), phases)
    return GemmMapping(
        rows,
        steps,
        wire,
        phases,
        scattered=phases > 1,
        may_idle=phases > 1,
        w_transposed=True,
        sections=sections,
    )


def _weight_gradient(task: Task, image: Geometry) -> GemmMapping | None:
    x, (dy,) = task.factors
    parts, filters, _ = task.output.shape
    steps = combine("cdiv", dy.rows, TILE_COLUMNS)

    def wire(code: KernelSource, config: Config) -> Wiring:
        _declare(code, image, "sm90/im2col.cuh")
        windows = f"WindowSquares{{{_image_map(code, x, _windows(image), 64)}}}"
        return Wiring(
            squares(code, dy, False), windows, f"Parts{{{code.integer(steps)}, {code.integer(parts)}}}"
        )

    if not (image.fits_tma and dy.is_aligned):
        return None
    share = combine("cdiv", steps, parts)
    return GemmMapping(filters, share, wire, parts, may_idle=True, x_transposed=True, w_transposed=True)


def convolution_mapping(task: Task) -> GemmMapping | None:
    image, x = geometry(task.anchors[0]), task.factors[0]
    if x.dtype.bytes != 2 or not x.is_aligned or x.layout == "view":
        return None
    if image.window.groups > 1 and not (
        groups_suit_products(task.anchors[0]) and task.output.layout == "dense"
    ):
        return None
    if task.op is ops.WGRAD_PARTS:
        return _weight_gradient(task, image)
    return _forward(task, image) if isinstance(task.op, ops.Forward) else _data_gradient(task, image)
