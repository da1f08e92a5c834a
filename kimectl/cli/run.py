"""`kimectl run`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A .kime file.")],
    inputs: Annotated[
        Path | None,
        typer.Option(help="A safetensors file of the inputs. By default they are seeded random values."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the outputs as safetensors.")
    ] = None,
    device: Annotated[str, typer.Option(help="cuda, cuda:N, or cpu for the NumPy reference.")] = "cuda",
    check: Annotated[
        bool, typer.Option("--check", help="Compare with the NumPy reference; exit 1 if wrong.")
    ] = False,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="First run under compute-sanitizer; exit 1 on a finding.")
    ] = False,
    dims: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="DIM=V", help="The size of random inputs. By default, the smallest bucket's."
        ),
    ] = None,
) -> None:
    """Run a plan once."""
    from kimectl.bench.once import run_once
    from kimectl.cli.console import print_table
    from kimectl.cli.outputs import check_output
    from kimectl.cli.quantized import quantization_lines
    from kimectl.cli.sizes import parse_sizes
    from kimectl.dtypes import find_dtype
    from kimectl.errors import CheckError, InputError
    from kimectl.plan.file import read_plan
    from kimectl.plan.safetensors import write_tensors
    from kimectl.sizes import format_shape

    if inputs and dims:
        raise InputError("--set sizes random inputs, so it cannot go with --inputs")
    if output and output.suffix.lower() in (".npy", ".npz", ".pt", ".json", ".csv", ".kime", ".yaml", ".yml"):
        raise InputError(
            f"cannot write {output}: outputs are saved as safetensors; end its name in .safetensors"
        )
    if output:
        check_output(output, [plan, *([inputs] if inputs else [])])
    sizes = parse_sizes(dims or [])
    if sanitize and device == "cpu":
        raise InputError("--sanitize checks kernels, and none runs with --device cpu")
    if sanitize and (check or not read_plan(plan).missing):  # otherwise the run is refused below
        from kimectl.bench import sanitizer

        sanitizer.sanitize(plan, inputs, device, sizes)
        print("memcheck found no errors")
    run = run_once(plan, inputs, device, check, sizes)
    where = "the NumPy reference on the CPU" if run.device == "cpu" else f"its kernels on {run.device}"
    data = ("" if inputs else ", with random inputs") + (" and random weights" * run.random_weights)
    compared = check and run.device != "cpu"
    rows = [
        (
            name,
            format_shape(array.shape),
            find_dtype(array.dtype.name),
            *([f"{run.comparisons[name].error:.1e}"] if compared else []),
        )
        for name, array in run.outputs.items()
    ]
    print_table(f"{plan}: ran {where}{data}", ["output", "shape", "dtype", *[">error"] * compared], rows)
    if check and (lines := quantization_lines(run.plan, run.plan.values)):
        print("the reference uses the dequantised weights, so the check leaves out:", *lines, sep="\n")
    if faults := [f"'{name}' {each.fault}" for name, each in run.comparisons.items() if each.fault]:
        raise CheckError(f"{plan}: {'; '.join(faults)}")
    if check:
        print("the check passed" if compared else "no kernel ran, so only finiteness was checked")
    if output:
        write_tensors(output, run.outputs)
        print(f"wrote {output}")
