"""Cubin to SASS, through nvdisasm."""

import subprocess
import tempfile
from pathlib import Path

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import file_error
from kimectl.nvrtc.toolkit import PROGRAM_COMMANDS, find_program


def disassemble(cubin: bytes) -> str:
    program = find_program("nvdisasm")
    if not program:
        raise MachineError(f"showing SASS needs nvdisasm; install it with: {PROGRAM_COMMANDS['nvdisasm']}")
    try:
        with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
            Path(folder, "kernel.cubin").write_bytes(cubin)
            command = [program, "--print-code", "kernel.cubin"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise file_error("run", program, error) from None
    if result.returncode:
        raise InputError(f"{program} cannot read the cubin: {result.stderr.strip()}")
    return result.stdout
