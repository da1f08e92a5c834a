"""The words of `inspect --graph`, which the terminal and the picture share."""

from collections.abc import Iterator

from kimectl.passes.explain import ExplainedLaunch, Explanation

Row = tuple[str, str]  # its style, and its text


def headline(name: str, graph: Explanation) -> str:
    launches, folds = len(graph.launches), len(graph.folds)
    text = f"{name} on {graph.arch}: {launches} {'launch' if launches == 1 else 'launches'} in each call"
    if folds:
        text += f", and {folds} {'fold' if folds == 1 else 'folds'} at load and refit"
    return text


def remarks(graph: Explanation) -> Iterator[str]:
    if not graph.current:
        yield (
            "Another version of kimectl compiled this plan, and this version would give it other launches. "
            "These are the plan's own, with each line as the spec writes it; why they were not fused further "
            "is unknown. Inspect the spec to see what this version does."
        )
    if graph.in_place:
        views = ", ".join(f"{name} = {expression}" for name, expression in graph.in_place.items())
        yield f"Read in place, with no launch: {views}"
    if graph.unused:
        yield f"Dropped, since no output needs them: {', '.join(graph.unused)}"


def launch_rows(launch: ExplainedLaunch) -> Iterator[Row]:
    if launch.fused:
        yield "fused", f"fuses {', '.join(launch.fused)}"
    for value in launch.stores:
        if value.expression:
            yield "value", f"{value.name}: {value.type} = {value.expression}"
        else:
            yield "value", f"{value.name}: a part of the line, from {', '.join(launch.reads)}"
        if value.reason:
            yield "reason", f"stored because {value.reason}"


def graph_text(name: str, graph: Explanation) -> str:
    paragraphs = ["\n".join([headline(name, graph), *remarks(graph)])]
    for kind, launches in (("fold", graph.folds), ("launch", graph.launches)):
        for number, launch in enumerate(launches, 1):
            rows = (
                f"    {text}" if style == "reason" else f"  {text}" for style, text in launch_rows(launch)
            )
            paragraphs.append("\n".join([f"{kind} {number}: {launch.line}", *rows]))
    return "\n\n".join(paragraphs)
