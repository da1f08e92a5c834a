"""Fits the constants of kimectl/families/sm90/cost.py to recorded races. It needs no GPU.

    python -m tests.perf.cost_model [RACES]

It prints the constants, and how much slower the model's first choice is than the best that was measured.
`make figures` records the races in its folder; to keep them, copy that file into this one.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from scipy.optimize import least_squares

from kimectl.base.errors import InputError
from kimectl.cli import main
from kimectl.families.sm90.config import Config
from kimectl.families.sm90.cost import H100, Machine, microseconds
from kimectl.families.sm90.space import Problem
from tests.perf.races import RACES, SiteRaces, read_races

Numbers = NDArray[np.float64]

RECORDED = Path(__file__).with_name(RACES)

app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None, add_completion=False)


@dataclass(frozen=True)
class TimedProduct:
    problem: Problem
    alone: bool
    configs: Sequence[Config]
    times: Numbers

    def predicted(self, machine: Machine) -> Numbers:
        own = np.array([microseconds(self.problem, config, machine) for config in self.configs])
        # Neighbours add about the same time to every candidate.
        return own if self.alone else own + max(0.0, float(np.median(self.times - own)))


def merge_races(site: SiteRaces) -> TimedProduct:
    """Each configuration's first time, at the clock of the first race."""
    times: dict[Config, float] = {}
    for race in site.races:
        # Clocks differ from race to race. Those who ran in an earlier one show by how much.
        drift = statistics.median([race[each] / times[each] for each in race if each in times] or [1])
        times |= {config: time / drift for config, time in race.items() if config not in times}
    return TimedProduct(site.problem, site.alone, list(times), np.array(list(times.values())))


def regrets(products: Sequence[TimedProduct], machine: Machine) -> list[float]:
    """For each product, the time of the model's first choice over the best time."""
    return [float(each.times[each.predicted(machine).argmin()] / each.times.min()) for each in products]


def fit(products: Sequence[TimedProduct], start: Machine = H100) -> Machine:
    """It works on the constants' logarithms, and holds them loosely to `start`."""
    first = np.log(astuple(start))

    def machine_of(logs: Numbers) -> Machine:
        return Machine(*np.exp(logs).tolist())

    def residuals(logs: Numbers) -> Numbers:
        machine = machine_of(logs)
        parts = [part for product in products for part in _errors(product.predicted(machine), product.times)]
        return np.concatenate([0.06 * (logs - first), *parts])

    bounds = first - 2, first + 2
    return machine_of(
        least_squares(residuals, first, bounds=bounds, loss="soft_l1", f_scale=0.1, max_nfev=12).x
    )


def _errors(predicted: Numbers, times: Numbers) -> Iterator[Numbers]:
    # The order of the fastest few matters most, and an error common to a product's candidates least.
    errors, weights = np.log(predicted / times), (times.min() / times) ** 3 + 0.08
    yield (errors - 0.7 * np.average(errors, weights=weights)) * weights
    # What picking by the prediction would lose, with near ties shared so that it is smooth.
    odds = (predicted.min() / predicted) ** 60
    yield np.array([4 * np.average(np.log(times / times.min()), weights=odds)])


@app.command()
def refit(
    races: Annotated[Path, typer.Argument(help="The tuner's races.")] = RECORDED,
) -> None:
    """Fit the cost model of Hopper products, and print its constants."""
    products = [merge_races(site) for site in read_races(races)]
    if not products:
        raise InputError(f"{races} holds no race")
    fitted = fit(products)
    for name, value in asdict(fitted).items():
        print(f"{name}: float = {value:.3g}")
    print(f"\nThe first choice's time over the best, in {len(products)} products:")
    for label, machine in (("present constants", H100), ("fitted constants", fitted)):
        found = regrets(products, machine)
        print(f"{label}: mean {statistics.geometric_mean(found):.3f}, worst {max(found):.2f}")


if __name__ == "__main__":
    main(app)
