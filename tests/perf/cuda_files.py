"""How many published .cu files compile with no edit.

    python -m tests.perf.cuda_files FOLDER [--draw 10] [--skip 10] [--nvcc]

FOLDER has a subfolder for each group of projects. A file counts if at least one kernel comes out of it.
"""

import argparse
import random
import re
import subprocess
import tempfile
from pathlib import Path

from kimectl.base.errors import KimeError
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.model import Binary, Job, Options, read_source
from kimectl.nvrtc.toolkit import disassemble

_HEADER_FOLDERS = ("include", "inc", "Common", "common", "src")


def draw(group: Path, skip: int, count: int) -> list[Path]:
    """From the files that define a kernel, in an order that is random but always the same."""
    files = sorted((path for path in group.rglob("*.cu") if b"__global__" in path.read_bytes()), key=str)
    random.Random(0).shuffle(files)
    return files[skip : skip + count]


def include_dirs(file: Path, group: Path) -> tuple[Path, ...]:
    """In place of the project's build: each folder above the file, and the usual ones for headers in it."""
    above = [folder for folder in file.parents if group in folder.parents]
    places = (folder / name for folder in above for name in ("", *_HEADER_FOLDERS))
    return tuple(dict.fromkeys(place for place in places if place.is_dir()))


def _instructions(cubin: bytes) -> list[tuple[str, ...]]:
    """Each kernel's, without the names, which differ between the compilers."""
    kernels = re.split(r"^\.text\.", disassemble(cubin), flags=re.MULTILINE)[1:]
    lines = (re.findall(r"/\*[0-9a-f]{4,}\*/\s+([^;]*);", kernel) for kernel in kernels)
    return [tuple(re.sub(r"`\(.*|c\[0x4\]\[\w+\]", "", line) for line in each) for each in lines]


def against_nvcc(file: Path, folders: tuple[Path, ...], binary: Binary) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "nvcc.cubin")
        flags = [
            f"-arch={DEFAULT_TARGET.name}",
            "--expt-relaxed-constexpr",
            *(f"-I{each}" for each in folders),
        ]
        if subprocess.run(["nvcc", "-cubin", *flags, "-o", cubin, file], capture_output=True).returncode:
            return "nvcc fails"
        theirs, ours = _instructions(cubin.read_bytes()), _instructions(binary.cubin)
    # NVRTC addresses shared memory with 64 bits and nvcc with 32, so those kernels differ.
    comparable = [kernel for kernel in ours if not re.search(r"\b(?:LDS|STS|ATOMS|LDGSTS)", " ".join(kernel))]
    same = sum(kernel in theirs for kernel in comparable)
    return f"nvcc makes {len(theirs)}; {same} of {len(comparable)} with no shared memory have its SASS"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draw", type=int, default=10, help="files from each group")
    parser.add_argument("--skip", type=int, default=0, help="files of each group to pass over first")
    parser.add_argument("--nvcc", action="store_true", help="compare each kernel's SASS with nvcc's")
    arguments = parser.parse_args()
    compiled, tried = 0, 0
    for group in sorted(arguments.folder.glob("*/")):
        for file in draw(group, arguments.skip, arguments.draw):
            folders, name = include_dirs(file, group), file.relative_to(arguments.folder)
            tried += 1
            try:
                binary = compile_source(Job(read_source(file), DEFAULT_TARGET, Options(include_dirs=folders)))
            except KimeError as error:
                lines = str(error).splitlines()
                print(f"FAILED {name}", *dict.fromkeys([*lines[1:2], lines[-1]]), sep="\n    ", flush=True)
                continue
            compiled += 1
            notes = [f"{len(binary.functions)} kernels", f"{len(binary.skipped.templates)} templates listed"]
            if arguments.nvcc:
                notes.append(against_nvcc(file, folders, binary))
            print(f"ok     {name}: {', '.join(notes)}", flush=True)
    print(f"{compiled} of {tried} files compile")


if __name__ == "__main__":
    main()
