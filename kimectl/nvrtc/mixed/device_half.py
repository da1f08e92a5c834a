"""Compiles what is left of a preprocessed file without its host code."""

import re
from dataclasses import replace

from kimectl.base.errors import CompileError
from kimectl.nvrtc.cuda import finish, run_program
from kimectl.nvrtc.flags import without_preprocessing
from kimectl.nvrtc.headers import find_headers
from kimectl.nvrtc.isolated import Compiler
from kimectl.nvrtc.mixed import errors
from kimectl.nvrtc.mixed.conditions import doubts
from kimectl.nvrtc.mixed.declarations import plain_code, read_declarations
from kimectl.nvrtc.mixed.errors import Complaint
from kimectl.nvrtc.mixed.launches import MOST_INSTANCES, SAME_TYPE, Launch, find_launches
from kimectl.nvrtc.mixed.libraries import is_skipped
from kimectl.nvrtc.mixed.selection import Selection
from kimectl.nvrtc.mixed.unit import Unit, readable
from kimectl.nvrtc.model import Binary, Job, Skipped

_LAUNCHES = "<launches>"
# Constants, constexpr functions and prototypes have no execution space. Each round needs all its errors.
_FLAGS = ("-default-device", "-Xcudafe=--error_limit=100000")
# NVRTC has a pow(float, int) in float, which nvcc lacks and no overload can hide. So the file, and the pow
# that implicit.h gives it, use another name.
_POW = "kimectl_pow"


def _as_written(text: str) -> str:
    """Mangled symbols, by which the log is read, stay as they are."""
    return re.sub(rf"\b{_POW}\b", "pow", text)


class _Instances:
    """One line of code for each instance, which makes the compiler emit it."""

    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches
        known = dict.fromkeys(self._key(launch) for launch in launches if launch.instance)
        self.wanted = dict(enumerate(list(known)[:MOST_INSTANCES], 1))
        self._unreached: set[object] = set()

    @staticmethod
    def _key(launch: Launch) -> tuple[str | None, tuple[str, ...], tuple[str, ...]]:
        return launch.instance, launch.guards, launch.namespace

    def text(self) -> str:
        lines = [SAME_TYPE] if self.wanted else []
        for number, (instance, guards, namespace) in self.wanted.items():
            checks = "".join(f'static_assert({guard}, ""); ' for guard in guards)
            code = f"inline __device__ void kimectl_launch_{number}() {{ {checks}(void)&{instance}; }}"
            opening = "".join(f"{head} {{ " for head in namespace)
            lines += [f'#line {number} "{_LAUNCHES}"', f"{opening}{code}{' }' * len(namespace)}"]
        return "".join(f"\n{line}" for line in lines)

    def give_up(self, complaints: list[Complaint]) -> bool:
        """Drops those that are not constant or that an `if constexpr` rules out, if there are any."""
        own = [each for each in complaints if each.place.file == _LAUNCHES and each.place.line in self.wanted]
        self._unreached |= {
            self.wanted[each.place.line] for each in own if "static assertion" in each.message
        }
        for each in own:
            self.wanted.pop(each.place.line, None)
        return bool(own)

    def others(self) -> list[Launch]:
        settled = {*self.wanted.values(), *self._unreached}
        return [launch for launch in self.launches if self._key(launch) not in settled]


def _skipped(selection: Selection, instances: _Instances, binary: Binary) -> Skipped:
    unit, others = selection.unit, instances.others()
    made = {re.sub(r"[<(].*", "", function.name).split("::")[-1] for function in binary.functions}
    made.update(launch.written.partition("<")[0].strip() for launch in others)
    templates = [(launch.place, launch.written) for launch in others]
    templates += (
        (unit.place(each.start), min(each.names))
        for each in selection.declarations
        if each.is_kernel
        and each.is_template
        and each.host_part
        and each.names - made
        and selection.in_main(each)
    )
    code = [(unit.place(each.start), name) for each in selection.skipped() for name in sorted(each.names)]
    return Skipped(
        headers=tuple(filter(is_skipped, unit.absent)),
        host_code=tuple(
            f"{readable(name)} ({selection.unit.short(place)})"
            for place, name in code
            if place.file == unit.main
        ),
        in_headers=sum(place.file != unit.main for place, _ in code),
        templates=tuple(
            dict.fromkeys(f"{readable(name)} ({unit.short(place)})" for place, name in templates)
        ),
    )


def compile_device_half(compiler: Compiler, job: Job, unit: Unit) -> Binary:
    """Each round drops the declarations and the instances that its errors show to be the host's."""
    plain = plain_code(unit.code)
    declarations = read_declarations(unit.code, plain)
    selection = Selection(unit, plain, declarations)
    missing = errors.missing_headers(unit, job)
    if unit.has_failed:
        raise errors.failure(job, selection, missing, unit.log)
    instances = _Instances(find_launches(unit, plain, declarations))
    options = without_preprocessing(job.options)
    options = replace(
        options, flags=(*options.flags, *(flag for flag in _FLAGS if flag not in options.flags))
    )
    headers = find_headers(Job(replace(job.source, text=""), job.target))
    while True:
        text = selection.text(" ".join([instances.text(), *options.instances])) + instances.text()
        text = f"#define pow {_POW}\n{text}"
        source = replace(job.source, text=text.encode("latin-1").decode(errors="surrogateescape"))
        half = Job(source, job.target, options)
        program = run_program(compiler, half, headers)
        program = replace(program, log=errors.requoted(_as_written(program.log), unit))
        complaints = errors.complaints(program.log)
        blames = (
            (place, each.message, each.text)
            for each in complaints
            for place in (each.place, *(() if each.place.file in unit.files else each.context[-1:]))
        )
        # What an instance names may only seem wrong, until the host's declarations have gone.
        if not (selection.give_up(blames) or instances.give_up(complaints)):
            break
    found = [*missing, *doubts(selection, job.options), *errors.unsure_traits(selection, text)]
    if found or complaints:
        raise errors.failure(job, selection, found, "" if program.compiled else program.log)
    try:
        binary = finish(compiler, half, headers, program)
    except CompileError as error:
        raise errors.with_hints(error, selection) from None
    functions = tuple(replace(each, name=_as_written(each.name)) for each in binary.functions)
    binary = replace(binary, functions=functions)
    log = errors.own_warnings(unit) + errors.without_unused(binary.log)
    return replace(binary, log=log, skipped=_skipped(selection, instances, binary))
