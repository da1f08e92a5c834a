"""Fits the constants of kimectl/families/sm90/cost.py.

    python tests/tools/cost_model.py measure times.jsonl FOLDER GROUP ...   (on the GPU)
    python tests/tools/cost_model.py fit times.jsonl                        (anywhere)

`measure` is `python -m kimectl.cli.figures measure`, with a longer shortlist whose times it records. Its
random products come from another seed, so that the published ones stay unseen. `fit` prints the constants,
and how much slower the model's first choice is than the best that was measured.
"""

import json
import statistics
import sys
from dataclasses import asdict, astuple

import numpy as np
from scipy.optimize import least_squares

from kimectl.bench.figures import groups
from kimectl.cli import figures
from kimectl.families.sm90.config import CHOSEN, Config, Traits
from kimectl.families.sm90.cost import H100, Machine, microseconds
from kimectl.families.sm90.gemm import mapping_of, problem_of
from kimectl.families.sm90.space import Problem
from kimectl.planner.lower import lower
from kimectl.tune import tuner
from kimectl.tune.candidates import CandidatePool


def measure(path, *arguments):
    tasks = {}

    class Recorded(CandidatePool):
        def race(self, numbers, rounds, milliseconds=0):
            samples, setting = super().race(numbers, rounds, milliseconds), self._setting
            if setting.spec.name not in tasks:
                tasks[setting.spec.name] = {task.output.name: task for task in lower(setting.spec).tasks}
            task = tasks[setting.spec.name][setting.output]
            mapping = mapping_of(task)
            record = {
                "name": f"{setting.spec.name} {task.line} {dict(setting.dims)}",
                "problem": mapping and asdict(problem_of(task, mapping, setting.dims)),
                "alone": not (setting.before or setting.after),
                "times": [
                    (*astuple(self.entrants[number][0]), statistics.median(times))
                    for number, times in samples.items()
                ],
            }
            with open(path, "a") as file:
                file.write(json.dumps(record) + "\n")
            return samples

    tuner.CandidatePool, tuner._CANDIDATES, groups._SEED = Recorded, 44, 1
    figures.app(["measure", *arguments])


def read_cases(path):
    """For each product, its first time for each configuration."""
    cases = {}
    with open(path) as file:
        for record in map(json.loads, file):
            ours = [entry for entry in record["times"] if entry[0] in ("tile", "stream")]
            if ours:
                traits = Traits(**record["problem"]["form"])
                problem = Problem(**{**record["problem"], "form": traits})
                times = cases.setdefault((record["name"], problem, record["alone"]), {})
                raced = {
                    Config(traits, family == "stream", *map(settings.get, CHOSEN)): time
                    for family, settings, time in reversed(ours)
                }
                # Clocks differ from race to race. Those who ran in an earlier one show by how much.
                drift = statistics.median(
                    [raced[each] / times[each] for each in raced if each in times] or [1]
                )
                times |= {config: time / drift for config, time in raced.items() if config not in times}
    return [(*key, list(times), np.array(list(times.values()))) for key, times in cases.items()]


def fit(path):
    cases, start = read_cases(path), np.log(astuple(H100))

    def predictions(logs):
        machine = Machine(*np.exp(logs).tolist())
        for _, problem, alone, configs, times in cases:
            predicted = np.array([microseconds(problem, each, machine) for each in configs])
            # Neighbours add about the same time to every candidate.
            yield predicted + (0 if alone else max(0, np.median(times - predicted))), times

    def residuals(logs):
        parts = [0.06 * (logs - start)]
        for predicted, times in predictions(logs):
            # The order of the fastest few matters most, and an error common to a product's candidates least.
            errors, weights = np.log(predicted / times), (times.min() / times) ** 3 + 0.08
            parts.append((errors - 0.7 * np.average(errors, weights=weights)) * weights)
            # What picking by the prediction would lose, with near ties shared so that it is smooth.
            odds = (predicted.min() / predicted) ** 60
            parts.append([4 * np.average(np.log(times / times.min()), weights=odds)])
        return np.concatenate(parts)

    bounds = start - 2, start + 2
    logs = least_squares(residuals, start, bounds=bounds, loss="soft_l1", f_scale=0.1, max_nfev=12).x
    for name, value in asdict(Machine(*np.exp(logs).tolist())).items():
        print(f"{name}: float = {value:.3g}")
    regrets = [times[predicted.argmin()] / times.min() for predicted, times in predictions(logs)]
    print(f"first over best: mean {statistics.geometric_mean(regrets):.3f}, worst {max(regrets):.2f}")


if __name__ == "__main__":
    {"measure": measure, "fit": fit}[sys.argv[1]](*sys.argv[2:])
