"""`--base REV`: the files of a git revision, in a temporary folder. The repository is only read."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import file_error

# A hook sets these, for the folder that it runs in.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Checkout:
    revision: str
    repository: Path
    folder: Path

    def counterpart(self, path: Path) -> Path:
        """Where the revision has this path, if it has it. One outside the repository is its own."""
        real = _real(path)
        return (
            self.folder / real.relative_to(self.repository) if real.is_relative_to(self.repository) else path
        )

    def spell(self, message: str) -> str:
        """With paths as git spells them, since the folder will be gone."""
        return message.replace(f"{self.folder}/", f"{self.revision}:").replace(
            str(self.folder), self.revision
        )


def _real(path: Path) -> Path:
    """A file that is a link keeps its own name, which git knows it by."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _git(folder: Path, *words: str, index: Path | None = None) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    environment |= {"GIT_INDEX_FILE": str(index)} if index else {}
    try:
        return subprocess.run(
            ["git", "-C", str(folder), *words],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise MachineError("--base needs git, which is not installed") from None
    except OSError as error:
        raise file_error("run", "git", error) from None


def _output(done: subprocess.CompletedProcess[str], failure: str) -> str:
    if done.returncode:
        raise InputError(f"{failure}: {' '.join(done.stderr.removeprefix('fatal: ').split())}")
    return done.stdout.removesuffix("\n")


@contextmanager
def checked_out(revision: str, path: Path) -> Iterator[Checkout]:
    """The whole tree of the repository that holds `path`, since sources and headers may lie anywhere."""
    real = _real(path)
    found = _git(real if real.is_dir() else real.parent, "rev-parse", "--show-toplevel")
    repository = Path(_output(found, f"--base cannot find the git repository of {path}")).resolve()
    if real != repository and not _git(repository, "check-ignore", "--quiet", "--", str(real)).returncode:
        raise InputError(f"git ignores {path}, so {revision} has no version of it; give BASE and NEW")
    # A suffix on `:/text` would become part of the text, so the name is resolved first.
    commit = revision
    for suffix in ("", "^{commit}"):
        named = _git(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", commit + suffix)
        if named.returncode:
            raise InputError(
                f"--base {revision}: the repository {repository} has no such commit; "
                "check its spelling, or fetch it if the clone is shallow"
            )
        commit = named.stdout.strip()
    with tempfile.TemporaryDirectory(prefix="kimectl-") as temporary:
        root = Path(temporary).resolve()
        _export(repository, commit, root / "tree", root / "index")
        yield Checkout(revision, repository, root / "tree")


def _export(repository: Path, commit: str, folder: Path, index: Path) -> None:
    """As a checkout would write it: `git archive` drops and rewrites files by their attributes."""
    failure = f"cannot read {commit[:12]} from {repository}"
    folder.mkdir(exist_ok=True)
    _output(_git(repository, "read-tree", commit, index=index), failure)
    _output(_git(repository, "checkout-index", "--all", f"--prefix={folder}/", index=index), failure)
    for row in _output(_git(repository, "ls-files", "--stage", "-z", index=index), failure).split("\0"):
        facts, _, name = row.partition("\t")
        if facts.startswith(_SUBMODULE_MODE) and (repository / name / ".git").exists():
            _export(repository / name, facts.split()[1], folder / name, index)
