"""`kimectl inspect --graph`. It lowers a spec, and compiles nothing."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.files import write_file
from kimectl.base.targets import TARGETS, parse_target
from kimectl.cli.arguments import read_spec
from kimectl.cli.graph_text import graph_text
from kimectl.cli.outputs import GRAPH_SVG, check_output
from kimectl.passes.explain import Explanation, explain_program, explain_spec
from kimectl.passes.pipeline import stages
from kimectl.plan.model import Plan
from kimectl.runtime.core.device import present_target
from kimectl.spec.check import check_spec
from kimectl.spec.model import Spec

_OTHER_PASSES = (
    "Another version of kimectl compiled this plan. These are this version's passes on its spec, and they do "
    "not give the plan's launches."
)


def show_graph(
    path: Path, plan: Plan | None, arch: str | None, *, as_json: bool, passes: bool, output: Path | None
) -> None:
    """`plan` is what `path` holds, or None for a spec."""
    if output:
        _check_picture(output, path, plan)
    if plan:
        spec = check_spec(plan.spec, plan.name)
        graphs = [explain_program(spec, program) for program in plan.programs]
    else:
        spec = read_spec(path)
        graphs = [explain_spec(spec, present_target() if arch is None else parse_target(arch))]
    if output:
        from kimectl.cli.graph_picture import draw

        write_file(output, draw(spec.name, graphs[0]))
    if as_json:
        print(
            json.dumps(
                {"name": spec.name, "graphs": [_data(spec, each, passes) for each in graphs]}, indent=2
            )
        )
        return
    if passes:
        print("\n\n".join(_passes_text(spec, graph) for graph in graphs))
    elif not output:
        print("\n\n".join(graph_text(spec.name, graph) for graph in graphs))
    if output:
        print(f"wrote {output}")


def _check_picture(output: Path, path: Path, plan: Plan | None) -> None:
    if output.suffix.lower() != ".svg":
        raise InputError(f"cannot write {output}: the picture is an SVG file; end its name in .svg")
    if plan and len(plan.programs) > 1:
        archs = ", ".join(program.arch for program in plan.programs)
        raise InputError(f"{path} has code for {archs}, and a picture shows one; choose it with --arch")
    check_output(output, [path], GRAPH_SVG)


def _stages(spec: Spec, graph: Explanation) -> dict[str, str]:
    return {"spec": str(spec.graph)} | {name: str(each) for name, each in stages(spec, TARGETS[graph.arch])}


def _data(spec: Spec, graph: Explanation, passes: bool) -> dict[str, Any]:
    return asdict(graph) | ({"passes": _stages(spec, graph)} if passes else {})


def _passes_text(spec: Spec, graph: Explanation) -> str:
    paragraphs = [] if graph.current else [_OTHER_PASSES]
    before = None
    for name, text in _stages(spec, graph).items():
        heading = f"# {spec.name} on {graph.arch}, as written" if before is None else f"# after {name}"
        paragraphs.append(f"{heading}: no change" if text == before else f"{heading}\n{text}")
        before = text
    return "\n\n".join(paragraphs)
