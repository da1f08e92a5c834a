"""A decoder's steps in a ring of host buffers, so that the host fills one while the device runs another."""

import weakref
from abc import ABC, abstractmethod
from functools import lru_cache

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.sizes import resolve, round_up
from kimectl.base.tensors import Tensor
from kimectl.plan.model import Plan
from kimectl.runtime.core.device import Context, context_of, find_gpu, program_for
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.resources import Event, PinnedMemory, Stream
from kimectl.runtime.gpu_plan import GpuPlan
from kimectl.runtime.loaded import LoadedPlan

SLOTS = 4
_ALIGNMENT = 256


class Ring(ABC):
    """It serves one thread at a time. A slot's `previous_ids` are the `next_ids` of the slot before it.

    A slot may be filled again once its step has been waited for.
    """

    def __init__(self, plan: LoadedPlan) -> None:
        self._largest = plan.buckets[-1]
        self._tensors = {each.name: each for each in (*plan.inputs, *plan.outputs)}
        own = [each for each in plan.inputs if each.name != "previous_ids"]
        own.append(Tensor("next_ids", self._tensors["previous_ids"].shape, self._tensors["next_ids"].dtype))
        self.slots = [self._arrays(own, self._largest) for _ in range(SLOTS)]
        for index, slot in enumerate(self.slots):
            slot["previous_ids"] = self.slots[index - 1]["next_ids"]
        self.logits: Array = np.empty(0)  # starts with those of the last step that kept them

    def keep_logits(self, sequences: int) -> None:
        """Makes room for them."""
        if sequences > len(self.logits):
            self.settle()
            self.logits = self._arrays([self._tensors["logits"]], {"sequences": sequences})["logits"]

    @abstractmethod
    def launch(self, slot: int, tokens: int, sequences: int, logits: bool) -> None:
        """Starts the step that a slot holds. It may raise the fault of any step that was not waited for."""

    @abstractmethod
    def wait(self, slot: int) -> None:
        """Until that slot's step has ended. It may raise a later step's fault too."""

    @abstractmethod
    def settle(self) -> None:
        """Waits for all that was started, even in part."""

    @abstractmethod
    def warm(self, **dims: int) -> None: ...

    def close(self) -> None:
        self.logits = np.empty(0)

    def _bytes(self, size: int) -> Array:
        return np.zeros(size, np.uint8)

    def _arrays(self, tensors: list[Tensor], dims: dict[str, int]) -> dict[str, Array]:
        starts = np.cumsum([0, *(round_up(each.bytes(dims), _ALIGNMENT) for each in tensors)]).tolist()
        memory = self._bytes(starts[-1])
        return {
            each.name: np.ndarray(resolve(each.shape, dims), each.dtype.numpy, memory, start)
            for each, start in zip(tensors, starts, strict=False)
        }


class _CpuRing(Ring):
    """A step runs as it is launched."""

    def __init__(self, plan: LoadedPlan) -> None:
        super().__init__(plan)
        self._plan = plan

    def launch(self, slot: int, tokens: int, sequences: int, logits: bool) -> None:
        arrays, dims = self.slots[slot], {"tokens": tokens, "sequences": sequences}
        inputs = {each.name: arrays[each.name][: resolve(each.shape, dims)[0]] for each in self._plan.inputs}
        out = {"next_ids": arrays["next_ids"][:sequences]}
        self._plan(inputs, out=out | ({"logits": self.logits[:sequences]} if logits else {}))

    def wait(self, slot: int) -> None:
        pass

    def settle(self) -> None:
        pass

    def warm(self, **dims: int) -> None:
        self._plan.warm(**dims)  # type: ignore[arg-type]


class _GpuRing(Ring):
    """The movers read and write its pinned memory themselves, so a step is one graph and an event."""

    def __init__(self, plan: GpuPlan) -> None:
        self._plan, self._context = plan, plan.context
        with self._context:
            self._stream, self._ended = Stream(), [Event() for _ in range(SLOTS)]
        self._handle, self._pinned = int(self._stream.handle), list[PinnedMemory]()
        super().__init__(plan)
        # An output at the address 0 is not copied.
        self._addresses = [
            [slot[name].ctypes.data if name in slot else 0 for name in self._tensors] for slot in self.slots
        ]
        self._logits_at = len(self._largest) + list(self._tensors).index("logits")
        weakref.finalize(self, _outlast, self._context, self._stream, self._pinned).atexit = False
        buckets = plan.buckets

        @lru_cache(maxsize=4096)
        def place(tokens: int, sequences: int) -> tuple[int, list[int]]:
            dims = {"tokens": tokens, "sequences": sequences}
            fits = [tokens <= each["tokens"] and sequences <= each["sequences"] for each in buckets]
            return fits.index(True), [dims[name] for name in buckets[0]]

        self._place = place

    def launch(self, slot: int, tokens: int, sequences: int, logits: bool) -> None:
        bucket, sizes = self._place(tokens, sequences)
        call = sizes + self._addresses[slot]
        if logits:
            call[self._logits_at] = self.logits.ctypes.data
        with self._context:
            self._plan.enqueue(bucket, call, self._handle)
            self._ended[slot].record(self._stream.handle)

    def wait(self, slot: int) -> None:
        with self._context:
            self._ended[slot].synchronize()
            if fault := self._plan.take_fault(self._handle):
                raise InputError(fault)

    def settle(self) -> None:
        with self._context:
            self._stream.synchronize()

    def warm(self, **dims: int) -> None:
        self._plan.warm(host=False, stream=self._handle, **dims)

    def close(self) -> None:
        """After the plan's own `close`, which waits."""
        super().close()
        del self._pinned[SLOTS:]

    def _bytes(self, size: int) -> Array:
        self.close()  # beyond the slots, it holds only the latest logits
        with self._context:
            self._pinned.append(memory := PinnedMemory(size))
        (array := np.frombuffer(memory.content, np.uint8)).fill(0)
        return array


def _outlast(context: Context, stream: Stream, pinned: list[PinnedMemory]) -> None:
    """Keeps the memory until the steps that were started ahead have ended, be it by a fault."""
    if not context.is_inherited:
        with context:
            cuda.cuStreamSynchronize(stream.handle)


def ring_of(plan: LoadedPlan) -> Ring:
    return _GpuRing(plan) if isinstance(plan, GpuPlan) else _CpuRing(plan)


def spare_bytes(plan: Plan, device: str) -> int:
    """What a GPU would have free once it held the plan's weights and one arena."""
    gpu = find_gpu(device)
    program = program_for(plan, gpu)
    with context_of(gpu):
        free, _ = check(cuda.cuMemGetInfo())
    working = max(bucket.arena_bytes + bucket.scratch_bytes for bucket in program.buckets)
    return int(free) - program.weight_bytes - working
