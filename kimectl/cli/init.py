"""`kimectl init`: write a starting spec."""

from pathlib import Path
from typing import Annotated

import typer

_DEFAULT_TEMPLATE = "bert-ffn"


def command(
    output: Annotated[Path, typer.Argument(metavar="OUT.yaml", help="The spec to write.")] = Path(
        "spec.yaml"
    ),
    template: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"A bundled spec to copy. [default: {_DEFAULT_TEMPLATE}]"),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="PATH", help="A checkpoint to write the spec for.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A model's folder or an ONNX file, to write the whole model's spec."
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="T", help="With --model: f16, bf16 or f32. [default: the checkpoint's]"),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="FORM", help="With --model: quantise its products, as compile does.")
    ] = None,
    dims: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="DIM=V", help="With an ONNX file: the buckets of a dynamic axis."),
    ] = None,
    match: Annotated[
        str, typer.Option(metavar="PATTERN", help="Use the tensors whose names contain this text or glob.")
    ] = "",
    force: Annotated[bool, typer.Option("--force", help="Overwrite OUT.yaml.")] = False,
) -> None:
    """Write a starting spec, from a template, a checkpoint or a whole model."""
    import os
    import shlex

    from kimectl.base.errors import InputError
    from kimectl.base.files import write_file
    from kimectl.tensorio.formats import is_onnx

    if template is not None and weights is not None:
        raise InputError("give --template or --weights, not both")
    if model is not None and (template, weights) != (None, None):
        raise InputError("give --model without --template and --weights")
    if model is None and (dtype, quantize) != (None, None):
        raise InputError(f"{'--quantize' if dtype is None else '--dtype'} needs --model")
    if dims and not (model and is_onnx(model)):
        raise InputError("--set needs an ONNX file as --model; give other specs their dims when compiling")
    if match and weights is None:
        raise InputError("--match needs --weights")
    if not {output.suffix.lower(), Path(os.path.realpath(output)).suffix.lower()} <= {".yaml", ".yml"}:
        raise InputError(
            f"cannot write {output}: a spec's name ends in .yaml; "
            "give a template with --template, or a checkpoint with --weights"
        )
    if os.path.lexists(output) and not force:
        raise InputError(f"{output} exists; choose another name, or pass --force to overwrite it")
    if model is not None and is_onnx(model):
        (text, title), weights = _from_onnx(model, dims or [], dtype, quantize), model
    elif model is not None:
        from kimectl.cli.console import warn
        from kimectl.importers.folder import read_folder

        folder, weights = read_folder(model), model
        text, title = folder.text(dtype, False, warn, quantize), folder.title
    elif weights is None:
        text, title = _from_template(template or _DEFAULT_TEMPLATE)
    else:
        text, title = _from_checkpoint(weights, match)
    write_file(output, text)
    following = ["kimectl", "compile", str(output), *(["--weights", weights] if weights else [])]
    print(f"wrote {output}: {title}\nnext: {shlex.join(following)}")


def _from_template(name: str) -> tuple[str, str]:
    import json
    import re

    from kimectl.base.errors import InputError
    from kimectl.base.files import PLANS

    templates = {path.stem: path for path in sorted(PLANS.rglob("*.yaml"))}
    if not (path := templates.get(name.removesuffix(".yaml"))):
        raise InputError(f"unknown template '{name}'; choose from {', '.join(templates)}")

    # A kernel's source is named relative to the spec, which is moving.
    def located(found: re.Match[str]) -> str:
        return f"source: {json.dumps(str((path.parent / found[1]).resolve()), ensure_ascii=False)}"

    text = re.sub(r"\bsource: ([\w./-]+\.(?:cu|ptx))\b", located, path.read_text(encoding="utf-8"))
    return text, f"the template {path.stem}"


def _from_onnx(path: str, dims: list[str], dtype: str | None, quantize: str | None) -> tuple[str, str]:
    from kimectl.build.sources import read_source
    from kimectl.cli.console import warn
    from kimectl.spec.load import parse_overrides

    source = read_source(path, warn, parse_overrides(dims), dtype=dtype, quantize=quantize)
    assert source.imported
    return source.imported.text, f"{len(source.spec.lines)} lines from {path}"


def _from_checkpoint(path: str, pattern: str) -> tuple[str, str]:
    from kimectl.base.errors import InputError
    from kimectl.checkpoints.opening import open_checkpoint
    from kimectl.checkpoints.starter import draft_spec

    if not (draft := draft_spec(open_checkpoint(path), pattern)):
        wanted = f" whose name matches '{pattern}'" if pattern else ""
        raise InputError(f"{path} holds no f64, f32, f16 or bf16 matrix{wanted}; start from a --template")
    return draft.text(), draft.title
