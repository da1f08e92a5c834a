"""Fits the constants of kimectl/families/sm90/cost.py.

    python tests/tools/cost_model.py measure times.jsonl 16x4096x4096 512x768x3072 ...   (on the GPU)
    python tests/tools/cost_model.py fit times.jsonl                                     (anywhere)

`fit` prints the constants, and how much slower the model's first choice is than the best that was measured.
"""

import json
import random
import statistics
import sys
from dataclasses import asdict, astuple, fields

import numpy as np
from scipy.optimize import least_squares

from kimectl.bench.tuning.trials import Trials
from kimectl.bench.tuning.tuner import setting_for
from kimectl.families.sm90.cost import H100, Machine, microseconds
from kimectl.families.sm90.shape import Shape
from kimectl.families.sm90.space import Problem
from kimectl.planner.draft import Draft
from kimectl.planner.lower import lower
from kimectl.spec.product import product_spec
from kimectl.targets import DEFAULT_TARGET

BEST, OTHERS = 48, 32


def measure(path, *products):
    trials = Trials("cuda")
    with open(path, "w") as file:
        for product in products:
            spec = product_spec(*map(int, product.split("x")))
            draft = Draft(spec, lower(spec), DEFAULT_TARGET)
            (site,) = draft.sites
            ranked = draft.ranked(site)
            rest = ranked[BEST : 4 * BEST]
            choices = ranked[:BEST] + random.Random(0).sample(rest, min(OTHERS, len(rest)))
            trials.open(setting_for(draft, site))
            sound = [
                number
                for number, built in enumerate(draft.build((site, choice) for choice in choices))
                if not built.handicap and not trials.admit(number, built.kernel, built.launch)
            ]
            samples = trials.race(sound, 4, 0)
            times = [(choices[i].family, choices[i].settings, statistics.median(samples[i])) for i in sound]
            print(json.dumps({"product": product, "times": times}), file=file, flush=True)


def read_case(line):
    record = json.loads(line)
    m, n, k = map(int, record["product"].split("x"))
    stageable, chosen = n % 8 == 0, [field.name for field in fields(Shape)][3:]
    shapes = [
        Shape(1, stageable, family == "stream", *map(settings.get, chosen))
        for family, settings, _ in record["times"]
    ]
    problem = Problem(m, n, k, 2 * m * k, 1, stageable, 2, 0, 0, may_split=True)
    return problem, shapes, np.array([time for *_, time in record["times"]])


def fit(path):
    with open(path) as file:
        cases = [read_case(line) for line in file]
    start = np.log(astuple(H100))

    def predictions(logs):
        machine = Machine(*np.exp(logs).tolist())
        return [
            np.array([microseconds(problem, each, machine) for each in shapes])
            for problem, shapes, _ in cases
        ]

    def residuals(logs):
        parts = [0.03 * (logs - start)]
        for predicted, (*_, times) in zip(predictions(logs), cases, strict=True):
            # The order of the fastest few matters most, and an error common to a product's candidates least.
            errors, weights = np.log(predicted / times), (times.min() / times) ** 3 + 0.08
            parts.append((errors - 0.7 * np.average(errors, weights=weights)) * weights)
        return np.concatenate(parts)

    logs = least_squares(residuals, start, loss="soft_l1", f_scale=0.04, max_nfev=20).x
    for name, value in asdict(Machine(*np.exp(logs).tolist())).items():
        print(f"{name}: float = {value:.3g}")
    regrets = [
        times[each.argmin()] / times.min() for each, (*_, times) in zip(predictions(logs), cases, strict=True)
    ]
    print(f"first over best: mean {statistics.geometric_mean(regrets):.3f}, worst {max(regrets):.2f}")


if __name__ == "__main__":
    {"measure": measure, "fit": fit}[sys.argv[1]](*sys.argv[2:])
