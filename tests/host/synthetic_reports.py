"""Bench reports of made-up numbers."""

from kimectl.bench.report import CUBLASLT, OURS, Case, Environment, Report, Timing
from kimectl.measure.method import Ceilings, Method

HOSTILE = '=1+1 <img src=x onerror="document.title=1"> | [a](b) *c* `d` @e &amp; \x1b[2J\n# f'


def timing(side, microseconds, **fields):
    samples = tuple(round(microseconds * (1 + step / 1000), 6) for step in (0, -4, 3, 1, -1, 4, -2, 2, -3))
    return Timing(side, samples, 0.002, **fields)


def case(plan="made-up", tokens=16, ours=10.0, peer=12.0, **fields):
    timings = (timing(OURS, ours), *([timing(CUBLASLT, peer)] if peer else []))
    defaults = {"flops": 2 * tokens * 10**7, "bytes": 2 * 10**7, "choices": ("tile",), "spill_bytes": 0}
    return Case(plan, {"tokens": tokens}, **{**defaults, "timings": timings, **fields})


def report(*cases, gpu="Synthetic GPU"):
    environment = Environment(gpu, "sm_90a", 100, {"driver": "0"}, "2000-01-01")
    return Report(environment, Method(), Ceilings(500.0, 2.5), cases)


def golden():
    ours = timing(OURS, 10.0, latency=(14.0, 15.0, 16.0), joules=0.004)
    peers = timing(CUBLASLT, 12.0, note="products only"), timing("torch", 20.0)
    wrong = case(tokens=32, timings=(), failure="y is wrong")
    return report(case(timings=(ours, *peers)), wrong)
