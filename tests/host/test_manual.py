"""The manual against the product: options, example specs and links."""

import re
from pathlib import Path

import pytest
import typer

from kimectl.cli.app import COMMANDS, app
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
