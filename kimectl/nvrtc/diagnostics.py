"""The compilers' logs as errors that show the line and name the way out."""

import os
import re

from kimectl.base.errors import LACKS, CompileError, MachineError
from kimectl.nvrtc.toolkit import missing_package

# Past these lines, an error is shown without its source.
_MOST_LINES, _MOST_ERRORS = 60, 100
_PTX_PLACE = re.compile(r"^ptxas [^\n]*?, line (\d+); (error|fatal) *: (.*)$", re.MULTILINE)
_HOST_CODE = re.compile(
    r"host (functions|variables) are not allowed|__host__ function is not allowed|<<<|\bmain\("
)
_HOST_ADVICE = re.compile(r"\. Consider using -default-device.*")
_HOST_HEADER = re.compile(r"[a-z_]+|(string|time|unistd|sys/\w+)\.h")
_MISSING = re.compile(r'open source file "([^"\n]+)"')
_REASON = re.compile(r"\b(?:[Ee]rror|fatal)\b(?! *: Ptx assembly aborted)")
_LACK = "|".join(["out of memory", "Memory allocation failure", *map(os.strerror, LACKS)])
# The severity opens the line, or follows its place. Quoted source is indented, and may say anything.
_MACHINE_FAULT = re.compile(
    r"^(?! )(?:[^:\n]*: )?(?:catastrophic error|(?:\w+ )?fatal|libnvvm|(?<=nvrtc: )error)"
    rf"(?!.*directive:).*?: *({_LACK}).*",
    re.IGNORECASE | re.MULTILINE,
)


def text_of(output: bytes) -> str:
    return output.rstrip(b"\0").decode(errors="replace")


def check_machine(log: str) -> None:
    """Raises if a compile failed for want of something, which has the same status as a bad source."""
    if fault := _MACHINE_FAULT.search(log):
        raise MachineError(fault[0])
    if (missing := _MISSING.search(log)) and (package := missing_package(missing[1])):
        raise MachineError(
            f"it includes {missing[1]}, and the {package.name} headers are not installed; "
            f"install them with: {package.command}"
        )


def _hint(log: str) -> str:
    if missing := _MISSING.search(log):
        header = missing[1]
        if _HOST_HEADER.fullmatch(header):
            return (
                f"<{header}> is for host code, and only device code is compiled. "
                "Remove it, or use libcu++, whose headers are <cuda/std/...>."
            )
        return f"If {header} is in another folder, name that folder with -I."
    if "specified by .target is higher" in log:
        return "The PTX's .target is newer than the architecture. Choose another with --arch."
    if _HOST_CODE.search(log):
        return (
            "The source holds host code, and only device code is compiled. Mark helpers __device__, and "
            "remove main and the launches or put them under #ifndef __CUDACC_RTC__."
        )
    return ""


def compile_error(name: str, log: str, hint: str | None = None) -> CompileError:
    """Only a failure with a reason is the source's. ptxas gives none when it runs out of memory."""
    if not _REASON.search(log):
        raise MachineError("the compiler failed and gave no reason, as it does when memory runs out")
    text = re.sub(r"^(\S.*?)\((\d+)\): ", r"\1:\2: ", _HOST_ADVICE.sub("", log), flags=re.MULTILINE)
    chatter = ("ptxas info", "ptxas   ", "ERROR NVJITLINK", "Compilation terminated")
    lines = [
        line[:400]
        for line in text.strip().splitlines()
        if not line.startswith(chatter) and " detected in " not in line
    ]
    # Warnings come in source order, and must not push the first error out of sight.
    first = next((index for index, line in enumerate(lines) if re.search(r"\berror\b *:", line)), 0)
    shown = lines[first : first + _MOST_LINES]
    later = [line for line in lines[first + _MOST_LINES :] if re.match(r"\S.*\berror\b *:", line)]
    shown += later[:_MOST_ERRORS]
    if len(later) > _MOST_ERRORS:
        shown.append(f"... and {len(later) - _MOST_ERRORS} more errors")
    return CompileError(
        "\n".join([f"cannot compile {name}", *shown, _hint(log) if hint is None else hint]).strip()
    )


def could_be_host_code(error: str) -> bool:
    """Not so a refused option, or the failed assertions by which a kernel turns down its settings."""
    messages = re.findall(r"^\S.*:\d+: [\w ]*error[ #\w-]*: (.*)", error, re.MULTILINE)
    return not all(message.startswith("static assertion failed") for message in messages)


def is_assembler_error(log: str) -> bool:
    return bool(_PTX_PLACE.search(log))


def quote_ptx(log: str, ptx: str, name: str | None) -> str:
    """Shows the line of each of ptxas's errors. With no `name`, places come from the PTX's line info."""
    lines = ptx.split("\n")
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))

    def quote(error: re.Match[str]) -> str:
        number = int(error[1])
        place = f"{name or 'PTX'}:{number}"
        if not name and (marks := re.findall(r"\.loc\s+(\d+) (\d+)", "\n".join(lines[:number]))):
            place = f"{files[marks[-1][0]]}:{marks[-1][1]}"
        return f"{place}: error: {error[3]}\n  {''.join(lines[number - 1 : number]).strip()}"

    return _PTX_PLACE.sub(quote, log)


def warnings(log: str) -> list[str]:
    """What a successful compile had to say, without the resource reports."""
    pattern = r"^.*(?:\bwarning\b.*:|Potential Performance Loss).*(?:\n .*)*"
    return list(dict.fromkeys(re.findall(pattern, log, re.MULTILINE)))
