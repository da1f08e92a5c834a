"""`kimectl compile`: its options, and which kind of input they belong to."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kimectl.base.errors import InputError
from kimectl.cli.arguments import is_model
from kimectl.cli.kernel_options import Defines, Flags, Includes, Instances, Words, kernel_options

_SPEC_SUFFIXES = (".yaml", ".yml")
_KERNEL_SUFFIXES = (".cu", ".cuh", ".ptx")
_SPEC_OPTIONS = ("weights", "strip", "dims", "tune", "lock", "locks", "no_lock", "cluster", "gpus")
_MODEL_OPTIONS = ("dtype", "batch_invariant", "quantize")
_SHARED_OPTIONS = ("files", "output", "arch")


def _refuse_other_kind(context: typer.Context, file: Path, is_spec: bool) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        given = source is not None and source.name == "COMMANDLINE"
        if given and option.name in _MODEL_OPTIONS:
            if not is_model(file):
                advice = f"; in a spec, write `{option.name}:`" if is_spec else ""
                raise InputError(
                    f"{option.opts[0]} is an option for a model's folder, not for {file}{advice}"
                )
        elif given and option.name not in _SHARED_OPTIONS and (option.name in _SPEC_OPTIONS) != is_spec:
            kinds = ("a .cu or .ptx kernel", "a spec") if is_spec else ("a spec", "a kernel")
            raise InputError(f"{option.opts[0]} is an option for {kinds[0]}, but {file} is {kinds[1]}")


def command(
    context: typer.Context,
    files: Annotated[
        list[Path],
        typer.Argument(help="Models' folders, ONNX files, specs (.yaml), or one kernel (.cu, .ptx)."),
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A .kime, .cubin or .ptx file; for several specs, a folder. Default: named after FILES.",
        ),
    ] = None,
    arch: Annotated[
        Words, Option(metavar="A,B", help="Architectures. Default: the GPU's, or sm_90a.")
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="T", help="Model: f16, bf16 or f32. Default: the model's own.")
    ] = None,
    quantize: Annotated[
        str | None,
        Option(metavar="Q", help="Model: hold matrices as int4, uint4, fp4, int8, uint8, fp8 or lossless."),
    ] = None,
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Model: give an input the same bits in any batch.")
    ] = False,
    weights: Annotated[
        str | None, Option(metavar="PATH", help="Spec: a checkpoint's file or folder.")
    ] = None,
    strip: Annotated[
        bool, Option("--strip", help="Spec: replace a plan that holds weights by one without.")
    ] = False,
    dims: Annotated[Words, Option("--set", metavar="DIM=V", help="Spec: override a dim.")] = None,
    tune: Annotated[bool, Option("--tune", help="Spec: time the candidates on the GPU.")] = False,
    lock: Annotated[Path | None, Option(help="Spec: the file of tuned choices, which --tune writes.")] = None,
    locks: Annotated[
        bool, Option("--locks", help="Spec: as --lock, with the .lock file beside each spec.")
    ] = False,
    no_lock: Annotated[bool, Option("--no-lock", help="Spec: ignore the .lock file beside it.")] = False,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spec: compile and tune on this Dask scheduler's workers.")
    ] = None,
    gpus: Annotated[
        Words, Option("--gpu", metavar="MODEL", help="Spec: the cluster's GPU model to tune on.")
    ] = None,
    defines: Defines = None,
    include_dirs: Includes = None,
    instances: Instances = None,
    standard: Annotated[str, Option("--std", help="Kernel: c++11, c++14, c++17 or c++20.")] = "c++17",
    optimization: Annotated[int, Option("-O", "--optimize", help="Kernel: ptxas's level, 0 to 3.")] = 3,
    fast_math: Annotated[bool, Option("--fast-math", help="Kernel: approximate arithmetic.")] = False,
    ftz: Annotated[bool, Option("--ftz", help="Kernel: flush float32 subnormals to zero.")] = False,
    max_registers: Annotated[int | None, Option(help="Kernel: cap a thread's registers.")] = None,
    load_caching: Annotated[str | None, Option(help="Kernel: ca, cg, cs, lu or cv for global loads.")] = None,
    debug: Annotated[bool, Option("--debug", "-G", help="Kernel: debug info, unoptimised.")] = False,
    line_info: Annotated[bool, Option("--line-info", help="Kernel: source lines for profilers.")] = False,
    lto: Annotated[bool, Option("--lto", help="Kernel: link-time optimisation.")] = False,
    flags: Flags = None,
    threads: Annotated[
        int | None,
        Option(min=1, max=1024, help="Kernel: block size for occupancy. Default: its bound, or 256."),
    ] = None,
    dynamic_shared: Annotated[int, Option(min=0, help="Kernel: dynamic shared bytes for occupancy.")] = 0,
    fail_on_spill: Annotated[bool, Option("--fail-on-spill", help="Kernel: exit 1 if one spills.")] = False,
    as_json: Annotated[bool, Option("--json", help="Kernel: report as JSON.")] = False,
) -> None:
    """Build plans from models' folders, ONNX files or specs, or compile a CUDA or PTX kernel."""
    for file in files:
        suffix = _SPEC_SUFFIXES[0] if is_model(file) else file.suffix.lower()
        if suffix not in _SPEC_SUFFIXES + _KERNEL_SUFFIXES:
            from kimectl.checkpoints.opening import hub_advice

            advice = hub_advice(file)
            if file.name == "config.json" or suffix == ".safetensors":
                advice = f", such as {file.parent}"
            raise InputError(
                f"cannot compile {file}: give a spec (.yaml, .yml) or a kernel (.cu, .cuh, .ptx), "
                f"or an .onnx file or a model's folder{advice}"
            )
        if suffix in _KERNEL_SUFFIXES and len(files) > 1:
            raise InputError(f"cannot compile {file} with other files: give several specs, or one kernel")
        _refuse_other_kind(context, file, suffix in _SPEC_SUFFIXES)
    architectures = [name for word in arch or () for name in word.split(",")]
    if suffix in _SPEC_SUFFIXES:
        from kimectl.cli.compile_spec import CompileOptions, compile_specs

        request = CompileOptions(
            architectures=architectures,
            dtype=dtype,
            quantize=quantize,
            batch_invariant=batch_invariant,
            weights=weights,
            strip=strip,
            dims=dims or [],
            tune=tune,
            lock=lock,
            locks_beside=locks,
            no_lock=no_lock,
            cluster=cluster,
            gpus=gpus or [],
        )
        compile_specs(files, output, request)
        return

    from kimectl.cli.compile_kernel import Reporting, compile_kernel

    options = replace(
        kernel_options(defines, include_dirs, instances, standard, flags),
        optimization=optimization,
        fast_math=fast_math,
        flush_to_zero=ftz,
        max_registers=max_registers,
        load_caching=load_caching,
        debug=debug,
        line_info=line_info,
        link_time_optimization=lto,
    )
    compile_kernel(
        file, output, architectures, options, Reporting(threads, dynamic_shared, fail_on_spill, as_json)
    )
