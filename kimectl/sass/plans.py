"""A plan's kernels, found by name or by the line that they compute."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kimectl.base.errors import InputError, suggest
from kimectl.base.sizes import MULTIPROCESSORS, evaluate, format_dims
from kimectl.base.targets import TARGETS
from kimectl.families.codegen.source import OPTIONS
from kimectl.families.user import USER, compile_job
from kimectl.nvrtc.model import Function, Job, Options, Source
from kimectl.passes.explain import explain_program
from kimectl.plan.model import Bucket, Kernel, Plan, Program, Step
from kimectl.sass.files import KernelCode
from kimectl.spec.check import check_spec


class PlanKernels:
    """`folder` is where its spec's sources are looked for, and `sizes` picks the buckets that count."""

    def __init__(
        self, plan: Plan, folder: Path, sizes: Mapping[str, int], warn: Callable[[str], None]
    ) -> None:
        self._plan, self._folder, self._sizes, self._warn = plan, folder, sizes, warn
        self._program = plan.programs[0]
        self._kernels = {kernel.name: kernel for kernel in self._program.kernels}

    def labelled(self) -> dict[str, KernelCode]:
        """The kernel of each launch, under a label that another version of the plan would give it too."""
        launches = [(f"fold {fold.name}", fold.launch.kernel) for fold in self._program.folds]
        for bucket in self._buckets():
            where = f" at {format_dims(bucket.dims)}" if bucket.dims else ""
            launches += [(step.line + where, step.launch.kernel) for step in bucket.steps]
        codes = {
            name: self._code(self._program, self._kernels[name]) for name in {name for _, name in launches}
        }
        found, seen = {}, Counter[str]()
        for label, name in launches:
            seen[label] += 1
            found[label if seen[label] == 1 else f"{label}, launch {seen[label]}"] = codes[name]
        return found

    def pick(self, name: str) -> KernelCode:
        """By its name, by a line's, or by its name without the hash."""
        known = {
            kernel.name: (program, kernel)
            for program in reversed(self._plan.programs)
            for kernel in program.kernels
            if not kernel.is_library
        }
        if name in known:
            return self._code(*known[name])
        used = {step.launch.kernel for bucket in self._buckets() for step in bucket.steps}
        found = [each for each in known if each.rpartition("_")[0] == name]
        if self._sizes:
            found = [each for each in found if each in used] or found
        if len(found) == 1:
            return self._code(*known[found[0]])
        if kernel := self._of_line(name):
            return self._code(self._program, kernel)
        if found:
            raise InputError(
                f"{len(found)} kernels are called '{name}', so name one: {', '.join(found[:12])}"
            )
        steps = (step for bucket in self._program.buckets for step in bucket.steps)
        lines = dict.fromkeys(line for step in steps for line in step.line.split(", "))
        raise InputError(f"the plan has no kernel or launched line '{name}'{suggest(name, [*lines, *known])}")

    def _buckets(self) -> Sequence[Bucket]:
        """All, or the one that would serve a call of the sizes."""
        buckets = self._program.buckets
        for name in self._sizes.keys() - buckets[0].dims.keys():
            raise InputError(
                f"--set {name}: the plan has no such bucketed dim{suggest(name, buckets[0].dims)}"
            )
        fitting = [
            each for each in buckets if all(each.dims[dim] >= size for dim, size in self._sizes.items())
        ]
        if not fitting:
            raise InputError(
                f"no bucket holds {format_dims(self._sizes)}; the largest is {format_dims(buckets[-1].dims)}"
            )
        return fitting[:1] if self._sizes else fitting

    def _of_line(self, line: str) -> Kernel | None:
        """In the largest bucket, the launch that does most of the line's arithmetic, or else its last."""
        buckets = self._buckets()
        launches = [(bucket, step) for bucket in buckets for step in _steps_of(bucket, line)]
        if not launches:
            if folds := [fold for fold in self._program.folds if fold.name == line]:
                return self._kernels[folds[0].launch.kernel]
            host = self._fused_into(line)
            return self._of_line(host) if host else None
        largest = launches[-1][0]
        sizes = {**largest.dims, **self._plan.state_dims, MULTIPROCESSORS: 1}
        chosen = max(reversed(_steps_of(largest, line)), key=lambda step: evaluate(step.flops, sizes))
        kernel, where = self._kernels[chosen.launch.kernel], format_dims(largest.dims) or "its one size"
        if kernel.is_library:
            raise InputError(
                f"at {where}, line '{line}' is a call of {kernel.name}, whose code no plan holds"
            )
        if others := dict.fromkeys(
            step.launch.kernel for _, step in launches if step.launch.kernel != kernel.name
        ):
            self._warn(
                f"this is {kernel.name}, of line '{line}' at {where}; the line also launches "
                f"{', '.join([*others][:12])}; name one, or choose a bucket with --set"
            )
        return kernel

    def _fused_into(self, line: str) -> str | None:
        """The line whose launch computes this one on the way."""
        try:
            spec = check_spec(self._plan.spec, self._plan.name)
        except InputError:  # its launches can be named all the same
            return None
        launches = explain_program(spec, self._program).launches
        hosts = (each.line.split(", ") for each in launches if line in each.fused)
        return next((names[0] for names in hosts if line not in names), None)

    def _code(self, program: Program, kernel: Kernel) -> KernelCode:
        resources = kernel.registers, kernel.spill_bytes, kernel.stack_bytes, kernel.shared_bytes
        function = Function(kernel.name, kernel.function, *resources, (), None)
        job = self._job(program, kernel)
        return KernelCode(function, program.arch, kernel.sha256, kernel.cubin, kernel.ptx, job)

    def _job(self, program: Program, kernel: Kernel) -> Job:
        """What compiled it. A plan stores a source, but not its options."""
        target = TARGETS[program.arch]
        steps = (step for bucket in program.buckets for step in bucket.steps)
        family, *settings = next(
            (each.choice for each in steps if each.launch.kernel == kernel.name), ""
        ).split(" ")
        declared_name = kernel.name.rpartition("_")[0]
        is_generated = kernel.name == kernel.function
        if (
            is_generated
            or (family and family != USER.name)
            or declared_name not in self._plan.spec.get("kernels", ())
        ):
            return Job(
                Source(kernel.source, f"{kernel.name}.cu"), target, OPTIONS if is_generated else Options()
            )
        spec = check_spec(self._plan.spec, self._plan.name, self._folder)
        declared = spec.kernels[declared_name]
        source = Source(
            kernel.source, declared.source.name, declared.source.absolute().parent, from_user=True
        )
        pairs = (setting.partition("=") for setting in settings)
        chosen = {name: int(value) for name, _, value in pairs if re.fullmatch(r"-?\d{1,20}", value)}
        # Calls with other dtypes are other kernels.
        calls = (node for line in spec.graph.definitions for node in line.value.walk() if node.call)
        built = (
            compile_job(declared, call, chosen, source, target)
            for call in calls
            if call.name == declared_name
        )
        return next((job for name, _, job in built if name == kernel.name), Job(source, target))


def _steps_of(bucket: Bucket, line: str) -> list[Step]:
    return [step for step in bucket.steps if line == step.line or line in step.line.split(", ")]
