import json
import os
import re
import shutil
import subprocess
from html import escape, unescape

import pytest

from kimectl.base.text import printable
from kimectl.bench.page import WIDTH, ratios_by_size, roofline, write_html
from kimectl.bench.report import OURS
from tests.host.synthetic_reports import HOSTILE, case, golden, report, timing

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MANY = [
    case(tokens=int(1.2**power) + power, ours=10 + 1.2**power / 20, peer=12 + power) for power in range(49)
]
NAMED = case(HOSTILE, choices=(HOSTILE,), timings=(timing(OURS, 10), timing(HOSTILE, 9, note=HOSTILE)))

# The page allows no script, so a frame round it asks the questions.
FRAME = """<meta charset="utf-8"><script>
function look(frame) {
  const page = frame.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  const clipped = all(".chart text, .chart circle").filter((item) => {
    const inner = item.getBoundingClientRect(), outer = item.ownerSVGElement.getBoundingClientRect();
    return !inner.width || inner.left < outer.left - 1 || inner.right > outer.right + 1
      || inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1;
  });
  document.querySelector("pre").textContent = JSON.stringify({
    counts: ["#roofline circle", "#ratios .bar", "#cases td.name"].map((selector) => all(selector).length),
    clipped: clipped.length,
    foreign: all("script, img, link, [src], [onerror]").length,
    dangling: all("a").filter((link) => !page.querySelector(link.getAttribute("href"))).length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    name: all("#cases td.name")[0].textContent,
  });
}</script><pre></pre><iframe width="WIDTH" height="800" onload="look(this)" srcdoc="PAGE"></iframe>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
@pytest.mark.parametrize(("cases", "width"), [([NAMED], 400), ([NAMED, *MANY], 1200)])
def test_a_browser_draws_every_case_inside_its_chart(tmp_path, cases, width):
    write_html(
        report(*cases, case(HOSTILE, timings=(), failure=HOSTILE), gpu=HOSTILE), tmp_path / "page.html"
    )
    page = escape((tmp_path / "page.html").read_text())
    (tmp_path / "frame.html").write_text(FRAME.replace("WIDTH", str(width)).replace("PAGE", page))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + (" no-sandbox" if os.geteuid() == 0 else "")
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        [*command, (tmp_path / "frame.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    assert json.loads(unescape(re.search("<pre>(.*?)</pre>", shown.stdout)[1])) == {
        "counts": [len(cases)] * 3,
        "clipped": 0,
        "foreign": 0,
        "dangling": 0,
        "overflows": False,
        "name": printable(NAMED.label),
    }


@pytest.mark.parametrize(
    ("cases", "sections"),
    [
        (golden().cases, ["Failures", "Ratios by size", "Roofline", "Cases", "Environment"]),
        (golden().cases[1:], ["Failures", "Environment"]),
        ([case(peer=None, flops=0)], ["Cases", "Environment"]),
        ([NAMED], ["Ratios by size", "Roofline", "Cases", "Environment"]),
    ],
)
def test_a_section_appears_when_it_has_something_to_show(tmp_path, cases, sections):
    write_html(report(*cases), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page) == sections
    assert "<img" not in page
    assert "://" not in page


def test_a_case_at_the_ceiling_of_memory_lies_on_the_roof():
    chart = roofline({1: case(ours=8.0)}, report().ceilings)
    assert (chart.points[0].x, chart.points[0].y) == (chart.x.at(16), chart.y.at(16 * 2.5))


def test_ratios_run_from_the_least_work_and_fit_the_axis():
    chart = ratios_by_size({1: case(tokens=64, peer=0.1), 2: case(tokens=1, peer=900), 3: case(line="h")})
    assert [(number, peers["cuBLASLt"]) for number, _, peers in chart.rows] == [(2, 90), (1, 0.01)]
    assert chart.x.start < chart.x.at(0.01) < chart.x.at(90) < chart.x.end < WIDTH
