"""A report as one HTML page that needs no script and no other file."""

from dataclasses import asdict
from pathlib import Path

import jinja2

from kimectl.base.files import StrPath, write_file
from kimectl.base.text import figure, printable
from kimectl.bench import charts
from kimectl.bench.export import peer_names, ratios, table, timed_cases
from kimectl.bench.report import Report

COLOURS = 8  # as many as the style sheet has


def render(template: Path, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = figure
    return environment.get_template(template.name).render(**values)


def write_html(report: Report, path: StrPath) -> None:
    cases = dict(enumerate(timed_cases(report), 1))
    plans = list(dict.fromkeys(case.plan for case in cases.values()))
    columns, rows = table(report)
    page = render(
        Path(__file__).parent / "templates" / "report.html",
        report=report,
        method=asdict(report.method),
        cases=cases,
        columns=columns,
        rows=rows,
        failures=[case for case in report.cases if case.failure],
        summary=ratios(report.cases),
        summary_apart=ratios(report.cases, apart=True),
        peers=peer_names(report),
        notes=dict.fromkeys(
            (peer.side, peer.note) for case in cases.values() for peer in case.timings if peer.note
        ),
        colours={plan: index for index, plan in enumerate(plans)} if len(plans) <= COLOURS else {},
        roofline=charts.roofline(cases, report.ceilings),
        by_size=charts.ratios_by_size(cases),
        width=charts.WIDTH,
        row_height=charts.ROW_HEIGHT,
    )
    write_file(path, page)
