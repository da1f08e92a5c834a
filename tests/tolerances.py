"""An allowance for the outputs of the tests' own specs, which are a few lines deep."""

import math

from kimectl.verify.tolerance import line_tolerance


def output_tolerance(spec, output):
    each = [line_tolerance(line) for line in spec.graph.behind([output])]
    return type(each[-1])(math.hypot(*each))
