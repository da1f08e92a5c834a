"""Checking a call with torch tensors in a few microseconds, at a size and an address never seen before.

It passes only plain, dense tensors. For any other call it gives None, and call.py then either passes it or
says what is wrong.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from kimectl.base.sizes import Shape, product
from kimectl.base.tensors import Tensor
from kimectl.plan.launch import ADDRESS_ALIGNMENT
from kimectl.plan.model import Plan
from kimectl.runtime.arrays import Arrays
from kimectl.runtime.core.straight import Function

# From the inputs and the outputs that were given, to a BoundCall's bucket and words, and the call's result.
QuickCheck = Callable[[Arrays, Arrays], tuple[int, tuple[int, ...], Any] | None]

MOST_TENSORS = 64  # each output is compared with every other tensor


def quick_check(plan: Plan, device: str, leading: Mapping[str, int]) -> QuickCheck:
    """`leading` has the dims that several first axes stand for, with their number."""
    torch, buckets = sys.modules["torch"], plan.programs[0].buckets
    place, tensors = torch.device(device), (*plan.inputs, *plan.outputs)
    dims = {name: f"d{index}" for index, name in enumerate(buckets[0].dims)}
    parts = {dim: tuple(f"$axis {axis} of {dim}" for axis in range(count)) for dim, count in leading.items()}
    axes = {name: f"e{index}" for index, name in enumerate(sum(parts.values(), ()))}
    code, variables = Function("inputs, out", dims | axes), dims | axes

    def shape_of(tensor: Tensor) -> Shape:
        first = tensor.shape[:1]
        return (*parts.get(str(first[0]), first), *tensor.shape[1:]) if first else ()

    def spelled(sizes: Shape) -> str:
        return f"({''.join(f'{code.size(size)}, ' for size in sizes)})"

    def dtype_of(tensor: Tensor) -> str:
        return code.constant(getattr(torch, tensor.dtype.numpy.name))

    def require(condition: str) -> None:
        code.line(f"if not ({condition}): return None")

    def check(index: int, tensor: Tensor, unknown: set[str]) -> None:
        require(f"type(t{index}) is {code.constant(torch.Tensor)}")
        code.line(f"shape = t{index}.shape")
        for axis, size in enumerate(shape_of(tensor)):
            if isinstance(size, str) and size in unknown:
                unknown.remove(size)
                code.line(f"{variables[size]} = shape[{axis}]")
        require(
            f"shape == {spelled(shape_of(tensor))} and t{index}.dtype is {dtype_of(tensor)}"
            f" and t{index}.device == {code.constant(place)}"
            f" and t{index}.is_contiguous() and not t{index}.is_neg()"
        )

    def allocate(index: int, tensor: Tensor) -> None:
        shape = shape_of(tensor)
        strides = tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))
        empty = code.constant(_allocator(place))
        code.line(f"t{index} = {empty}()({spelled(shape)}, {spelled(strides)}, {dtype_of(tensor)})")

    outputs = list(enumerate(plan.outputs, len(plan.inputs)))
    every = ", ".join(f"t{index}" for index in range(len(tensors)))
    named = ", ".join(f"{code.constant(tensor.name)}: t{index}" for index, tensor in outputs)
    result = f"{{{named}}}" if len(outputs) > 1 else f"t{outputs[0][0]}"
    # The last call that gave all its outputs: its bucket, its words and, once it has come twice, its guard.
    last = code.constant([(0, (), None)])
    with code.block("try"):
        require(f"len(inputs) == {len(plan.inputs)}")
        for index, tensor in enumerate(plan.inputs):
            code.line(f"t{index} = inputs[{code.constant(tensor.name)}]")
        code.line(f"bucket, before, guard = {last}[0]")
        with code.block(f"if guard and len(out) == {len(outputs)}"):
            for index, tensor in outputs:
                code.line(f"t{index} = out[{code.constant(tensor.name)}]")
            unmoved = (f"t{index}.data_ptr() == before[{len(dims) + index}]" for index in range(len(tensors)))
            code.line(f"if guard({every}) and {' and '.join(unmoved)}: return bucket, before, {result}")
        unknown = {size for tensor in plan.inputs for size in shape_of(tensor) if isinstance(size, str)}
        others = [dim for dim in parts if dim in unknown]
        for index, tensor in enumerate(plan.inputs):
            check(index, tensor, unknown)
        for dim, names in parts.items():
            merged = code.size(product(names))
            if dim in others:
                require(f"{dims[dim]} == {merged}")
            code.line(f"{dims[dim]} = {merged}")
        require(" and ".join([*dims.values(), "True"]))
        for index, bucket in enumerate(buckets):
            fits = " and ".join(
                [*(f"{dims[name]} <= {size:d}" for name, size in bucket.dims.items()), "True"]
            )
            code.line(f"{'elif' if index else 'if'} {fits}: bucket = {index}")
        code.line("else: return None")
        for condition in plan.conditions:
            require(code.size(condition.holds))
        code.line("left = len(out)")
        for index, tensor in outputs:
            with code.block(f"if {(name := code.constant(tensor.name))} in out"):
                code.line(f"t{index}, left = out[{name}], left - 1")
                check(index, tensor, set())
            with code.block("else"):
                allocate(index, tensor)
        for index in range(len(tensors)):
            code.line(f"a{index} = t{index}.data_ptr()")
        addresses = [f"a{index}" for index in range(len(tensors))]
        require(
            f"not left and {' and '.join(addresses)} and not ({' | '.join(addresses)}) % {ADDRESS_ALIGNMENT}"
        )
        sizes = [code.size(product((each.dtype.bytes, *each.shape))) for each in tensors]
        for index, _ in outputs:
            require(sizes[index])
            for other in range(index):
                require(f"a{index} >= a{other} + {sizes[other]} or a{other} >= a{index} + {sizes[index]}")
        code.line(f"words = ({', '.join([*dims.values(), *addresses])},)")
        with code.block(f"if len(out) == {len(outputs)}"):
            code.line(f"{last}[0] = bucket, words, words == before and {code.constant(_guard)}({every})")
        code.line(f"return bucket, words, {result}")
    # An unknown name, a tensor with too few axes or no plain memory, or outputs that there is no room for.
    with code.block("except (LookupError, RuntimeError, ZeroDivisionError)"):
        pass
    return code.finish()


def _guard(*tensors: Any) -> Callable[..., bool] | None:
    """Tells in one step whether tensors are like these in all but their memory, as torch.compile does."""
    guards = getattr(sys.modules["torch"]._C._dynamo.guards, "TensorGuards", None)
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check if guards else None


def _allocator(device: Any) -> Callable[[], Callable[..., Any]]:
    """Gives what torch.compile's code allocates with, in a third of the time, if the device is current."""
    torch = sys.modules["torch"]
    bare = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    current = getattr(torch._C, f"_{device.type}_getDevice", lambda: None)

    def plain(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return lambda: (current() == device.index and bare) or plain
