"""Plans that need no compiler."""

from kimectl.plan.model import Bucket, Plan, Program
from kimectl.spec.check import check_spec
from kimectl.verify.once import with_random_weights


def codeless(document):
    """A plan with no kernels, which only the reference can run."""
    spec = check_spec(document, "deep")
    program = Program("sm_90a", (), (), tuple(Bucket(dims, (), (), 0, 0) for dims in spec.buckets))
    tensors, state = (
        (spec.inputs, spec.outputs, spec.weights),
        {"state": spec.state, "state_dims": spec.state_dims},
    )
    return with_random_weights(Plan(spec.name, spec.document, *tensors, (program,), **state))
