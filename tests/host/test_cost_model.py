"""From recorded races to the cost model's constants, on made-up times."""

import gzip
import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kimectl.base.errors import InputError
from kimectl.families.sm90.config import Traits
from kimectl.families.sm90.cost import H100, microseconds
from kimectl.families.sm90.space import Problem, configs_for
from tests.perf.cost_model import app, fit, merge_races
from tests.perf.races import RaceFile, SiteRaces, read_races

SLOWER = replace(H100, memory_rate=H100.memory_rate / 2, start=H100.start * 2)


def site(m, n, k):
    """Two races on a machine that is not the model's, with a slower clock in the second."""
    problem = Problem(
        Traits(),
        m=m,
        n=n,
        steps=k // 64,
        count=1,
        memory_bytes=2 * m * (k + n),
        w_bytes=2 * n * k,
        constant=True,
        follows=False,
        row_alignment=128,
        gathered=False,
        operand_bytes=0,
        operations=0,
        may_split=True,
    )
    configs = list(configs_for(problem, m <= 64))
    configs = configs[:: len(configs) // 8]

    def race(field, clock):
        return {config: float(f"{microseconds(problem, config, SLOWER) * clock:.4g}") for config in field}

    return SiteRaces(f"{m}x{n}x{k}", problem, True, [race(configs[:6], 1), race(configs[3:], 1.1)])


SITES = [site(1024, 4096, 4096), site(16, 4096, 4096), site(256, 1024, 512)]


def test_a_later_run_adds_to_the_file_and_replaces_what_it_races_again(tmp_path):
    path = tmp_path / "races.jsonl.gz"
    first = RaceFile(path)
    first.add(replace(SITES[1], alone=False))
    first.add(SITES[2])
    second = RaceFile(path)
    second.add(SITES[0])
    second.add(SITES[1])
    assert read_races(path) == SITES


def test_the_clock_of_a_later_race_is_taken_out():
    product = merge_races(SITES[0])
    assert len(product.configs) > 6 and product.times == pytest.approx(product.predicted(SLOWER), rel=2e-3)


def test_fitting_brings_the_predictions_to_the_times():
    products = [merge_races(each) for each in SITES]

    def worst_error(machine):
        return max(abs(each.predicted(machine) / each.times - 1).max() for each in products)

    assert worst_error(fit(products)) < worst_error(H100) / 2


def test_the_command_prints_constants_and_regret(tmp_path):
    RaceFile(tmp_path / "races").add(SITES[0])
    text = CliRunner().invoke(app, [str(tmp_path / "races")], catch_exceptions=False).stdout
    assert re.search(r"^memory_rate: float = \d", text, re.MULTILINE)
    assert re.search(r"fitted constants: mean 1\.\d+, worst 1\.\d+", text)


@pytest.mark.parametrize(
    "content", [b"text", gzip.compress(b"{}\n", mtime=0), gzip.compress(b"{}" * 99, mtime=0)[:-9]]
)
def test_another_file_is_refused(tmp_path, content):
    (tmp_path / "races").write_bytes(content)
    with pytest.raises(InputError, match="is not a file of races"):
        read_races(tmp_path / "races")
