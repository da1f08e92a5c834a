"""The wgmma instruction. It names each of its registers, so it cannot be written once for all widths."""

from kimectl.base.dtypes import DType
from kimectl.families.sm90.config import Config

_PTX_TYPES = {DType.F32: "tf32", DType.E4M3: "e4m3", DType.E5M2: "e5m2", DType.I8: "s8"}


def wgmma(x: DType, w: DType, config: Config, in_registers: bool = False) -> str:
    """A function whose slab is a descriptor of shared memory, or else `in_registers`."""
    count, traits = config.width // 2, config.traits
    sides = [(x, traits.x_transposed), (w, traits.w_transposed)][:: -1 if config.swapped else 1]
    sums = [f'"+{"f" if x.is_float else "r"}"(sums[{index}])' for index in range(count)]
    slab = [f'"r"(slab[{index}])' for index in range(4)] if in_registers else ['"l"(slab)']
    *names, wide, keep = (f"%{index}" for index in range(count + len(slab) + 2))
    slab_names = f"{{{', '.join(names[count:])}}}" if in_registers else names[count]
    types = ".".join(["f32" if x.is_float else "s32", *(_PTX_TYPES.get(t, str(t)) for t, _ in sides)])
    options = ", 1, 1" * x.is_float + "".join(
        f", {each:d}" for _, each in sides[in_registers:] if x.bytes == 2
    )
    parameter = "const u32 (&slab)[4]" if in_registers else "u64 slab"
    return f"""\
DEVICE void wgmma(Sum (&sums)[{count}], {parameter}, u64 wide, bool accumulate) {{
  asm volatile("{{ .reg .pred keep; setp.ne.u32 keep, {keep}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{config.width}k{32 // x.bytes}.{types}"
               " {{{", ".join(names[:count])}}}, {slab_names}, {wide}, keep{options}; }}"
               : {", ".join(sums)} : {", ".join(slab)}, "l"(wide), "r"(u32(accumulate)));
}}"""
