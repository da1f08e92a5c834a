from hypothesis import given
from hypothesis import strategies as st

from kimectl.base.sizes import OPERATORS, evaluate
from kimectl.runtime.core.straight import Function

NAME = "t); raise SystemExit #"
SIZES = st.recursive(
    st.integers(-9, 9) | st.just(NAME),
    lambda sizes: st.tuples(st.sampled_from(sorted(OPERATORS)), sizes, st.sampled_from([-3, 1, 5, NAME])),
)


@given(SIZES, st.integers(1, 99))
def test_a_written_size_has_its_value_and_no_name_enters_the_text(size, value):
    code = Function("a", {NAME: "a"})
    with code.block("if False"):
        code.size(size)
    code.line(f"return {code.size(size)}")
    assert code.finish()(value) == evaluate(size, {NAME: value})
