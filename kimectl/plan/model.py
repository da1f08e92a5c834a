"""A plan: all that the runtime needs, as frozen data."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.parameters import FLAG, PATH, expect
from kimectl.base.sizes import Condition, Size, evaluate
from kimectl.base.tensors import Tensor, Weight
from kimectl.plan.launch import LIBRARY, Launch
from kimectl.tensorio.values import Values


@dataclass(frozen=True)
class Kernel:
    name: str  # unique in its program
    function: str  # the entry point's symbol in the cubin
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int  # static, plus the most dynamic shared memory that a launch asks for
    cubin: bytes = field(repr=False)
    source: str = field(repr=False)
    ptx: str = field(repr=False)

    @property
    def is_library(self) -> bool:
        """Whether it only stands for cuBLASLt, whose code is not in the plan."""
        return self.name == LIBRARY

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.cubin).hexdigest()


@dataclass(frozen=True)
class Slot:
    """A weight's place in the device's one allocation of weights, and the ways into and out of its layout."""

    weight: str
    layout: str
    offset: int
    bytes: int
    pack: Launch
    unpack: Launch

    @property
    def is_lossless(self) -> bool:
        """Whether it starts with a header, which the runtime must write as it packs."""
        return self.layout == "lossless"


@dataclass(frozen=True)
class Fold:
    """A value made of weights alone. It lies among them, and is computed again at each refit."""

    name: str
    offset: int
    bytes: int
    launch: Launch


@dataclass(frozen=True)
class Buffer:
    """A value that lives between two launches, in the bucket's arena or in scratch."""

    name: str
    offset: int
    bytes: int
    scratch: bool


@dataclass(frozen=True)
class Step:
    """A launch, and what it is for."""

    line: str  # the line that it computes, or helps to
    choice: str  # the family and its configuration, in words
    tuned: bool
    flops: Size
    bytes: Size  # the least that it must move through device memory
    launch: Launch
    # Of the values that updates in place put in one buffer in turn, those that it writes, with that buffer.
    stores: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Bucket:
    dims: Mapping[str, int]
    steps: tuple[Step, ...]
    buffers: tuple[Buffer, ...]
    arena_bytes: int
    scratch_bytes: int
    # With movers, the places in the arena of the inputs, the outputs and the sizes.
    fixed: tuple[Buffer, ...] = ()

    @property
    def shared(self) -> dict[str, str]:
        """Each value that has a buffer only for its turn, with that buffer."""
        return {value: buffer for step in self.steps for value, buffer in step.stores}

    def work(self, dims: Mapping[str, int]) -> tuple[int, int]:
        """The FLOPs and the bytes of a call at these sizes."""
        flops = sum(evaluate(step.flops, dims) for step in self.steps)
        return flops, sum(evaluate(step.bytes, dims) for step in self.steps)


@dataclass(frozen=True)
class Movers:
    """The launches around a bucket's steps, where those are bound to its `fixed` buffers and its sizes.

    `inward` takes 8 bytes for each of the call's dims, and then for each input's and output's address. Its
    other arguments are pointers. No step may start before it has ended.
    """

    inward: Step
    outward: Step


@dataclass(frozen=True)
class Program:
    """A plan's code for one architecture."""

    arch: str
    kernels: tuple[Kernel, ...]
    slots: tuple[Slot, ...]
    buckets: tuple[Bucket, ...]  # the first one that fits a call is the smallest
    folds: tuple[Fold, ...] = ()
    movers: Movers | None = None  # with `device_sizes`

    @property
    def launches(self) -> list[Launch]:
        found = [step.launch for bucket in self.buckets for step in bucket.steps]
        found += [launch for slot in self.slots for launch in (slot.pack, slot.unpack)]
        found += [fold.launch for fold in self.folds]
        return found + ([self.movers.inward.launch, self.movers.outward.launch] if self.movers else [])

    def call_steps(self, bucket: Bucket) -> tuple[Step, ...]:
        """All that an eager call launches."""
        if not self.movers:
            return bucket.steps
        first, *rest = bucket.steps
        held_back = replace(first, launch=replace(first.launch, overlap=False))
        return self.movers.inward, held_back, *rest, self.movers.outward

    @property
    def weight_bytes(self) -> int:
        placed: tuple[Slot | Fold, ...] = (*self.slots, *self.folds)
        return max((each.offset + each.bytes for each in placed), default=0)


@dataclass(frozen=True)
class Memory:
    """Bytes held on the device."""

    weights: int
    plans: int
    scratch: int
    state: int = 0


@dataclass(frozen=True)
class Versions:
    """Of what compiled a plan."""

    kimectl: str
    nvrtc: str


@dataclass(frozen=True)
class Plan:
    name: str
    spec: Mapping[str, Any]  # the spec's document
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    weights: tuple[Weight, ...]
    programs: tuple[Program, ...]
    values: Mapping[str, Values] = field(default_factory=dict, repr=False)  # empty in a stripped plan
    assets: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # such as a tokenizer
    conditions: tuple[Condition, ...] = ()
    dims_as_written: bool = False  # format 1 stored a computed dim of the spec as its bare number
    state: tuple[Tensor, ...] = ()  # starts as zeros, and lasts from call to call
    state_dims: Mapping[str, int] = field(default_factory=dict)  # sized at load; these are the defaults
    versions: Versions | None = None  # older files do not say

    @property
    def missing(self) -> list[str]:
        """The weights that have no values yet."""
        return [weight.name for weight in self.weights if weight.name not in self.values]

    @property
    def key(self) -> str:
        """A hash that leaves out the weights' values and checkpoint names, so that fine-tunes share it."""
        from kimectl.plan.wire import plan_key

        return plan_key(self)

    def save(self, path: str | os.PathLike[str], *, strip: bool = False) -> None:
        """Writes the plan file atomically. Only `strip`, which leaves the weights out, drops a file's own."""
        from kimectl.plan.file import holds_weights, write_plan

        expect(PATH, path=path)
        expect(FLAG, strip=strip)
        if self.weights and not (self.values or strip) and holds_weights(path):
            raise InputError(
                f"cannot write {path}: it holds weights, and this plan has none; "
                "give the plan its weights, or pass strip=True to drop them"
            )
        write_plan(replace(self, values={}) if strip else self, path)
