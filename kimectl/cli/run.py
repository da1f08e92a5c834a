"""`kimectl run`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kimectl.base.errors import CheckError, InputError, KimeError
from kimectl.cli.arguments import NoLock, is_spec

if TYPE_CHECKING:
    from kimectl.verify.once import Run

_SOURCES = {
    "device": "the GPU",
    "reference": "NumPy, from the GPU's earlier lines: the plan does not store it",
}


def command(
    plan: Annotated[
        Path,
        typer.Argument(
            metavar="PLAN|SPEC", help="A plan, or a spec, a model's folder or an ONNX file to compile."
        ),
    ],
    texts: Annotated[
        list[str] | None,
        typer.Option(
            "--text",
            metavar="TEXT",
            help="A text for a model to embed, classify, tag or continue. Repeatable.",
        ),
    ] = None,
    pairs: Annotated[
        list[str] | None,
        typer.Option(
            "--pair", metavar="TEXT", help="A passage to rank for a --text, or a question's context."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results of --text as JSON.")] = False,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put each --text to a language model as a user's message.")
    ] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message of --chat.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most tokens to generate. By default, 256.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Draw each token. By default the likeliest is taken.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Draw among the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Draw among the likeliest tokens that add up to P.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Make the draws repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End the answer at this text too. Repeatable.")
    ] = None,
    cache_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The room in a language model's cache.")
    ] = None,
    inputs: Annotated[
        Path | None,
        typer.Option(help="A safetensors file of the inputs. By default they are seeded random values."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the outputs as safetensors.")
    ] = None,
    lines: Annotated[
        list[str] | None,
        typer.Option("--line", metavar="NAME", help="Show and write this inner line too. Repeatable."),
    ] = None,
    device: Annotated[str, typer.Option(help="cuda, cuda:N, or cpu for the NumPy reference.")] = "cuda",
    check: Annotated[
        bool, typer.Option("--check", help="Compare with the NumPy reference; exit 1 if wrong.")
    ] = False,
    expect: Annotated[
        Path | None,
        typer.Option(
            help="A safetensors file of outputs or lines for --inputs, from elsewhere; exit 1 if they differ."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="ERROR", help="The relative error allowed by --expect. By default it follows the dtypes."
        ),
    ] = None,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="First run under compute-sanitizer; exit 1 on a finding.")
    ] = False,
    dims: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="DIM=V", help="The size of random inputs. By default, the smallest bucket's."
        ),
    ] = None,
    no_lock: NoLock = False,
) -> None:
    """Run a plan once."""
    from kimectl.cli.arguments import parse_sizes
    from kimectl.cli.plans import quantization_lines
    from kimectl.plan.file import read_plan
    from kimectl.tensorio.formats import is_onnx
    from kimectl.tensorio.safetensors import write_tensors
    from kimectl.verify.once import run_once

    drawing = {"top_k": top_k, "top_p": top_p, "seed": seed}
    generating: dict[str, Any] = {
        "chat": chat or None,
        "system": system,
        "max_new_tokens": max_new_tokens,
        "stop": stop or None,
    }
    generating |= {"temperature": temperature, **drawing, "cache_tokens": cache_tokens}
    generating = {name: value for name, value in generating.items() if value is not None}
    if texts:
        from kimectl.cli.run_text import run_texts

        if any((inputs, output, lines, check, expect, tolerance is not None, sanitize, dims)):
            raise InputError("--text goes only with --pair, --json, --device and the options for generating")
        if temperature is None and generating.keys() & drawing:
            raise InputError("--top-k, --top-p and --seed go with --temperature; without it nothing is drawn")
        with _plan_file(plan, device, no_lock, random_weights=False) as (file, _):
            return run_texts(file, texts, pairs or [], device, as_json, generating)
    if pairs or as_json:
        raise InputError("--pair and --json go with --text")
    if generating:
        raise InputError(f"--{next(iter(generating)).replace('_', '-')} goes with --text")
    if inputs and dims and not is_onnx(plan):
        raise InputError("--set sizes random inputs, so it cannot go with --inputs")
    if expect and not inputs:
        raise InputError("--expect needs --inputs, the inputs from which those outputs were computed")
    if tolerance is not None and not (expect and 0 <= tolerance < 1):
        raise InputError("--tolerance goes with --expect, and is a relative error below 1, such as 0.02")
    sizes, asked = parse_sizes(dims or []), lines or []
    if sanitize and device == "cpu":
        raise InputError("--sanitize checks kernels, and none runs with --device cpu")
    axes = sizes if is_onnx(plan) else {}
    with _plan_file(plan, device, no_lock, random_weights=check and not expect, dims=axes) as (
        file,
        document,
    ):
        if axes:  # a size that the model needs fixed is no dim of its plan
            bucket = {} if inputs else read_plan(file).programs[0].buckets[0].dims
            sizes = {name: size for name, size in axes.items() if name in bucket}
        known = _line_names(file, asked) if asked or output else set()
        if output:
            _check_destination(output, known, [path for path in (plan, inputs, expect) if path])
        if sanitize and (check or not read_plan(file).missing):  # otherwise the run is refused below
            from kimectl.verify import sanitizer

            sanitizer.sanitize(file, inputs, device, sizes)
            print("memcheck found no errors")
        run = run_once(
            file,
            inputs,
            device,
            sizes,
            lines=asked,
            check=check,
            expect=expect,
            tolerance=tolerance,
            document=document,
        )
    _print_outputs(run, plan, random_inputs=not inputs)
    if (check or expect) and (losses := quantization_lines(run.plan, run.plan.values)):
        if check:
            print("the reference uses the dequantised weights, so the check leaves out:", *losses, sep="\n")
        else:
            print("the difference includes:", *losses, sep="\n")
    if run.checked:
        if run.checked.fault:
            raise CheckError(f"{plan}: {run.checked.fault}")
        print("no kernel ran, so only finiteness was checked" if run.device == "cpu" else "the check passed")
    if run.expected:
        if run.expected.fault:
            raise CheckError(f"{plan}, beside {expect}: {run.expected.fault}")
        print(f"{', '.join(run.expected.outputs)} agreed with {expect}")
    if output:
        inner = {name: line.array for name, line in run.lines.items() if name in asked}
        write_tensors(output, {**inner, **run.outputs})
        print(f"wrote {output}")


@contextmanager
def _plan_file(
    path: Path, device: str, no_lock: bool, random_weights: bool, dims: Mapping[str, int] | None = None
) -> Iterator[tuple[Path, Mapping[str, Any] | None]]:
    """A plan's file and, if it was built from a spec, that spec's document.

    A spec's plan lasts for the block. It is a file, since the sanitizer runs it in another process.
    """
    if not is_spec(path):
        yield path, None
        return
    import tempfile

    from kimectl.build import api
    from kimectl.cli.console import warn
    from kimectl.runtime.core.device import find_gpu

    arch = None if device == "cpu" else find_gpu(device).target.name
    plan = api.compile(path, arch=arch, dims=dims, lock=False if no_lock else None, warn=warn)
    if plan.missing and not random_weights:
        raise InputError(
            f"{path} is a spec, so it holds no weights; run the plan from `kimectl compile --weights`, "
            "or use random ones with --check and without --expect"
        )
    with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
        plan.save(file := Path(folder, f"{path.stem or 'model'}.kime"))
        try:
            yield file, plan.spec
        except KimeError as error:
            error.args = (str(error).replace(str(file), str(path)),)
            raise


def _line_names(path: Path, asked: list[str]) -> set[str]:
    """Of all the plan's lines, which must include those asked for."""
    from kimectl.plan.file import read_plan
    from kimectl.spec.check import check_spec
    from kimectl.verify.inner_lines import check_line_names

    plan = read_plan(path)
    graph = check_spec(plan.spec, plan.name).graph
    check_line_names(graph, asked)
    return {line.name for line in graph.definitions}


def _check_destination(output: Path, names: set[str], read: list[Path]) -> None:
    """A checkpoint is a safetensors file too, so an existing file may hold only this plan's lines."""
    from kimectl.cli.outputs import check_output
    from kimectl.tensorio.safetensors import open_tensors

    if output.suffix.lower() in (".npy", ".npz", ".pt", ".json", ".csv", ".kime", ".yaml", ".yml", ".onnx"):
        raise InputError(
            f"cannot write {output}: outputs are saved as safetensors; end its name in .safetensors"
        )
    check_output(output, read)
    if not output.exists() or not output.stat().st_size:
        return
    try:
        others = open_tensors(output).keys() - names
    except InputError as error:
        raise InputError(f"cannot write {output}, since {error}; name another file, or delete it") from None
    if others:
        raise InputError(
            f"cannot write {output}: it holds '{min(others)}', which is no output or line of this plan; "
            "name another file, or delete it"
        )


def _print_outputs(run: Run, plan: Path, random_inputs: bool) -> None:
    from kimectl.base.dtypes import find_dtype
    from kimectl.base.sizes import format_shape
    from kimectl.cli.console import print_table

    title = f"{plan}: ran "
    title += "the NumPy reference on the CPU" if run.device == "cpu" else f"its kernels on {run.device}"
    drawn = [
        name for name, is_random in (("inputs", random_inputs), ("weights", run.random_weights)) if is_random
    ]
    if drawn:
        title += f", with random {' and random '.join(drawn)}"
    columns = {">error": None if run.device == "cpu" else run.checked, ">against --expect": run.expected}
    compared = {heading: findings.outputs for heading, findings in columns.items() if findings}
    arrays = {**{name: line.array for name, line in run.lines.items()}, **run.outputs}
    headings = ["line" if run.lines else "output", "shape", "dtype", *compared]
    rows = [
        [
            name,
            format_shape(array.shape),
            find_dtype(array.dtype.name),
            *(f"{found[name].error:.1e}" if name in found else "" for found in compared.values()),
        ]
        for name, array in arrays.items()
    ]
    if run.lines and run.device != "cpu":
        headings.append("computed by")
        for name, row in zip(arrays, rows, strict=True):
            row.append(_SOURCES[run.lines[name].source if name in run.lines else "device"])
    print_table(title, headings, rows)
