"""The manual against the product: options, example specs and links."""

import re
from pathlib import Path

import pytest
import typer

from kimectl.base.targets import TARGETS
from kimectl.cli.app import COMMANDS, app
from kimectl.families.table import FAMILIES, ranked_choices
from kimectl.passes.pipeline import PASSES, lower
from kimectl.spec.load import load_spec

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
SPECS = {
    f"{page}-{index}": block
    for page, text in PAGES.items()
    for index, block in enumerate(re.findall(r"```yaml\n(.*?)```", text, re.DOTALL))
    if all(re.search(f"^{section}:", block, re.MULTILINE) for section in ("inputs", "ops"))
}


def prose(page):
    return re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", [None, *COMMANDS])
def test_the_options_of_a_command_are_those_in_its_section(name):
    program = typer.main.get_command(app)
    opening, *sections = prose("docs/commands.md").split("\n## ")
    if name:
        (section,) = (text for text in sections if text.startswith(f"{name}\n"))
    else:
        section = opening.partition("\n|")[0].replace("python -m", "")
    command = program.commands[name] if name else program
    options = {word for each in command.params for word in each.opts if word.startswith("-")}
    named = set(re.findall(r"[`\[ ](--?[A-Za-z][\w-]*)", section))
    assert named - {"--help"} == options


@pytest.mark.parametrize("example", SPECS)
def test_a_complete_spec_loads(write_spec, example):
    assert load_spec(write_spec(SPECS[example])).outputs


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
        name = str(target.relative_to(ROOT))
        if not target.exists() or (anchor and name in PAGES and anchor not in anchors(name)):
            broken.append(link)
    assert not broken


def first_cells(page):
    """The code words in the first two cells of its tables' rows."""
    cells = re.findall(r"^\| (`.*?) \|(?: (`\w+`) \|)?", PAGES[page], re.MULTILINE)
    return set(re.findall(r"`([\w-]+)`", str(cells)))


def test_the_glossary_has_a_row_for_each_family_and_setting(write_spec):
    spec = load_spec(
        write_spec(
            inputs={"x": [16, 256]},
            weights={"g": [256], "w": [256, 256], "q": {"shape": [256, 256], "quantize": "int4"}},
            ops={"y": "softmax(linear(linear(rms_norm(x, g), w), q))"},
        )
    )
    settings = {
        name
        for target in (TARGETS["sm_90a"], TARGETS["sm_80"])
        for task in lower(spec, target).tasks
        for name in ranked_choices(task, {}, target)[0].settings
    }
    assert {"scouts", "shortcut", "warps_m", "held"} <= settings
    assert settings | set(FAMILIES) <= first_cells("docs/glossary.md")


def test_the_contributors_page_has_a_row_for_each_pass_and_part():
    parts = {path.parent.name for path in ROOT.glob("kimectl/*/__init__.py")}
    assert parts | set(PASSES) <= first_cells("docs/contributing.md")
