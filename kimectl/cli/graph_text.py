"""The words of `inspect --graph`, which the terminal and the picture share."""

import re
from collections.abc import Iterator
from operator import attrgetter
from statistics import mode

from kimectl.passes.explain import ExplainedLaunch, Explanation
from kimectl.plan.layers import any_round, group_label, group_rounds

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
        views = (any_round(f"{name} = {expression}") for name, expression in graph.in_place.items())
        yield f"Read in place, with no launch: {', '.join(dict.fromkeys(views))}"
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


def _rows_text(launch: ExplainedLaunch) -> str:
    return "".join(f"\n{'    ' if style == 'reason' else '  '}{text}" for style, text in launch_rows(launch))


def _form(launch: ExplainedLaunch) -> str:
    """What it computes, whatever it reads: a first round reads other names than the later ones."""
    text = " ".join(
        [*launch.fused, *(f"{each.name} {each.type} {each.expression}" for each in launch.stores)]
    )
    return any_round(re.sub(r"[\w.]+", lambda word: "" if word[0] in launch.reads else word[0], text))


def graph_text(name: str, graph: Explanation) -> str:
    paragraphs = ["\n".join([headline(name, graph), *remarks(graph)])]
    for kind, launches in (("fold", graph.folds), ("launch", graph.launches)):
        numbers = {launch: number for number, launch in enumerate(launches, 1)}
        for group in group_rounds(launches, attrgetter("line"), _form):
            texts = [_rows_text(each) for each in group]
            shown = texts[0] if len(group) == 1 else mode(map(any_round, texts))
            paragraphs.append(f"{kind} {numbers[group[0]]}: {group_label(group[0].line, group)}{shown}")
    return "\n\n".join(paragraphs)
