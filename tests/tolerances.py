"""An allowance for the outputs of the tests' own specs, which are a few lines deep."""

import math

from kimectl.verify.tolerance import line_tolerance


def output_tolerance(spec, output):
    return math.hypot(*map(line_tolerance, spec.graph.behind([output])))
