"""A source and its headers, on their way to a machine that does not share our files."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import file_error, write_file
from kimectl.nvrtc.headers import find_headers
from kimectl.nvrtc.model import Job

_MACRO_INCLUDE = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+[A-Za-z_]", re.MULTILINE)


@dataclass(frozen=True)
class SourceBundle:
    job: Job
    files: Mapping[str, bytes]  # a user's own, by absolute path
    digest: str  # of every header, with those that a worker has installed


def pack(job: Job) -> SourceBundle:
    if not job.source.folder:
        return SourceBundle(job, {}, find_headers(job).digest)
    folder = os.path.realpath(job.source.folder)
    job = replace(job, source=replace(job.source, folder=Path(folder)))
    headers = find_headers(job)
    files = {os.path.join(folder, job.source.name): job.source.text.encode()}
    # Links do not travel, so each real folder is copied to where its includes spell it.
    copies = {folder: folder}
    for (name, beside), path in headers.paths.items():
        if beside in copies and path == f"{beside}/{name}":
            copy = os.path.normpath(os.path.join(copies[beside], name))
            copies.setdefault(os.path.realpath(os.path.dirname(path)), os.path.dirname(copy))
            try:
                files[copy] = Path(path).read_bytes()
            except OSError as error:
                raise file_error("read", path, error) from None
    for path, content in files.items():
        if _MACRO_INCLUDE.search(content):
            raise InputError(
                f"{path}: a macro names an #include, so that header cannot be sent to the cluster; "
                "spell out its name, or compile without --cluster"
            )
    return SourceBundle(job, files, headers.digest)


def unpack(bundle: SourceBundle, root: str) -> Job:
    """The job, reading copies of its files under `root`."""
    job = bundle.job
    for path, content in bundle.files.items():
        write_file(root + path, content)
    if job.source.folder:
        job = replace(job, source=replace(job.source, folder=Path(f"{root}{job.source.folder}")))
    if find_headers(job).digest != bundle.digest:
        raise MachineError(
            f"{job.source.name} would read other headers there than here; include your own by relative "
            "paths, and install the same kimectl, CUDA headers and CUTLASS on every machine"
        )
    return job
