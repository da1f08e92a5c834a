"""Importing a file of cases, with its own version of every module of its project.

Importing changes the interpreter for good, so it is done only in a worker, and for one file.
"""

import hashlib
import importlib
import importlib.util
import json
import os
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from kimectl.base.errors import InputError, KimeError, suggest
from kimectl.base.files import StrPath, file_error
from kimectl.callables.declare import DECLARED, Call, DeclaredCase

_PROJECT_MARKS = ("pyproject.toml", "setup.py", ".git")
_INSTALLED = {"site-packages", "dist-packages"}
_KERNEL_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp", ".ptx", ".cubin")
_OURS = Path(__file__).resolve().parents[1]
_LONGEST_LINE = 300


def split_name(word: StrPath) -> tuple[Path, str]:
    """`FILE.py:NAME` as its two parts. Any other path has no name."""
    found = re.fullmatch(r"(.*\.py):([^/]+)", os.fspath(word), re.DOTALL)
    return (Path(found[1]), found[2]) if found else (Path(word), "")


def is_python(word: StrPath) -> bool:
    path = split_name(word)[0]
    return path.suffix == ".py" and not os.path.isdir(path)


def project_of(path: Path) -> Path | None:
    """The nearest folder above a file that is a project's root."""
    folders = path.parents
    return next((each for each in folders if any(os.path.exists(each / m) for m in _PROJECT_MARKS)), None)


def _above_packages(folder: Path, limit: Path | None = None) -> Path:
    while folder != limit and (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    return folder


@dataclass(frozen=True)
class CaseFile:
    shown: str  # as it was typed
    path: Path  # absolute
    name: str  # the one case that is wanted, if not all are
    tree: Path  # holds its own version of the project
    other_tree: Path | None = None  # holds another version, of which it must import nothing
    builds: Path | None = None  # where torch builds extensions, which it tells apart by name alone

    @staticmethod
    def at(path: Path, name: str = "") -> "CaseFile":
        try:
            path.open("rb").close()
        except OSError as error:
            raise file_error("read", path, error) from None
        real = path.parent.resolve() / path.name
        return CaseFile(str(path), real, name, project_of(real) or _above_packages(real.parent))

    @property
    def project(self) -> Path:
        """A repository may hold several."""
        found = project_of(self.path)
        return found if found and found.is_relative_to(self.tree) else self.tree

    def owner(self, path: Path) -> Path | None:
        """The tree that a file belongs to. One may lie inside the other, or hold a Python environment."""
        trees = [each for each in (self.tree, self.other_tree) if each and path.is_relative_to(each)]
        if not trees or path.is_relative_to(_OURS) or path.is_relative_to(Path(os.__file__).parent):
            return None
        tree = max(trees, key=lambda each: len(each.parts))
        return None if _INSTALLED.intersection(path.relative_to(tree).parts) else tree

    @contextmanager
    def blaming(self, what: str, kind: type[KimeError]) -> Iterator[None]:
        """Around the user's code. Whatever it raises becomes one line, with the place in that code."""
        try:
            yield
        except (Exception, SystemExit) as error:
            raise kind(self.explain(what, error)) from None

    def explain(self, what: str, error: BaseException) -> str:
        places = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
        text = str(error)
        if isinstance(error, SyntaxError):
            places, text = [*places, (error.filename or "", error.lineno)], error.msg
        own = [
            f"{self.shown if Path(file) == self.path else file}:{line or 1}"
            for file, line in places
            if Path(file) == self.path or self.owner(Path(file))
        ]
        place = own[-1] if own else self.shown
        if isinstance(error, KimeError):
            return f"{place}: {text}"
        # A compiler gives the place first and the cause last. After CUDA's errors, torch adds only advice.
        lines = [line.strip()[:_LONGEST_LINE] for line in text.splitlines() if line.strip(" ^~")]
        shown = lines[:1] if text.startswith("CUDA error") else dict.fromkeys(lines[:1] + lines[-1:])
        return f"{place}: {what} raised {type(error).__name__}: {' ... '.join(shown)}".removesuffix(": ")


class _OwnVersions:
    """Takes from the file's tree what Python would find in the other, as through an editable install."""

    def __init__(self, file: CaseFile, other: Path) -> None:
        self._file, self._other = file, other
        self._copies = _installed_from({other, other / file.project.relative_to(file.tree)})
        self.refusal = ""  # kept, since the importer may catch the error and carry on with other code

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if not spec:
            for built in self._built_elsewhere(name, path or sys.path):
                self._refuse(f"{name} is built only on the other side, as {built}")
        if not (spec and spec.has_location and spec.origin):
            return spec
        if (found := Path(spec.origin).resolve()) in self._copies:
            self._refuse(f"{name} is {found}, which was installed from the other side")
        if self._file.owner(found) != self._other:
            return spec
        if not (own := self._file.tree / found.relative_to(self._other)).is_file():
            self._refuse(f"{name} is {found}, which is the other side's, and there is no {own}")
        return importlib.util.spec_from_file_location(name, own)

    def _built_elsewhere(self, name: str, folders: Sequence[str]) -> Iterator[Path]:
        file = self._file
        for folder in (Path(each) for each in folders if file.owner(Path(each)) == file.tree):
            stem = self._other / folder.relative_to(file.tree) / name.rpartition(".")[2]
            yield from filter(Path.is_file, (Path(f"{stem}{suffix}") for suffix in EXTENSION_SUFFIXES))

    def _refuse(self, cause: str) -> None:
        self.refusal = f"{cause}; give BASE and NEW as two copies of the project, each built in place"
        raise ImportError(self.refusal)


def _installed_from(projects: Collection[Path]) -> set[Path]:
    """The files that `pip install FOLDER` copied out of these."""
    from importlib.metadata import distributions

    addresses = {each.as_uri() for each in projects}
    return {
        Path(str(file.locate())).resolve()
        for each in distributions()
        if (origin := json.loads(each.read_text("direct_url.json") or "{}")).get("url") in addresses
        and not origin.get("dir_info", {}).get("editable")
        and each.name != "kimectl"
        for file in each.files or ()
    }


class LoadedFile:
    def __init__(self, file: CaseFile) -> None:
        self.file, self._opened = file, set[str]()
        self._finder: _OwnVersions | None = None
        if file.other_tree:
            self._finder = _OwnVersions(file, file.other_tree)
            sys.meta_path.insert(0, self._finder)
            # A relative path to a source must not lead to the other version either.
            if file.owner(folder := Path.cwd()) == file.other_tree:
                own = file.tree / folder.relative_to(file.other_tree)
                os.chdir(own if own.is_dir() else file.tree)
        if file.builds:
            os.environ["TORCH_EXTENSIONS_DIR"] = str(file.builds)
        sys.addaudithook(self._note_opening)
        sys.argv = [str(file.path)]
        with file.blaming("importing it", InputError):
            self._names = vars(_execute(file))
        self._check_imports()

    def _check_imports(self) -> None:
        if self._finder and self._finder.refusal:
            raise InputError(f"{self.file.shown}: {self._finder.refusal}")

    def _note_opening(self, event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and isinstance(path := arguments[0], str | Path):
            self._opened.update([os.path.abspath(path)] if str(path).endswith(_KERNEL_SUFFIXES) else ())

    def cases(self) -> dict[str, DeclaredCase]:
        """Those that the file declares, or imports by name."""
        imported = {id(each) for each in self._names.values()}
        found: dict[str, DeclaredCase] = {}
        for each in (each for each in DECLARED if each.home is self._names or id(each) in imported):
            if found.setdefault(each.name, each) is not each:
                raise InputError(
                    f"{self.file.shown} has two cases called '{each.name}'; rename one, or use name="
                )
        return found

    def call(self, name: str) -> Call:
        """A case's function, or any other of the file."""
        if name in (cases := self.cases()):
            return cases[name].call
        functions = {key: each for key, each in self._names.items() if callable(each)}
        if name not in functions:
            raise InputError(f"{self.file.shown} has no function '{name}'{suggest(name, cases | functions)}")
        return Call(functions[name])

    def sources(self) -> set[str]:
        """The hashes of its project's modules, and of the kernels' sources that they have read so far."""
        self._check_imports()  # a call may import too
        modules = (each for each in list(sys.modules.values()) if isinstance(each, ModuleType))
        files = {vars(each).get("__file__") for each in modules} | self._opened
        paths = (Path(each) for each in files if isinstance(each, str))
        return {
            hashlib.sha256(path.read_bytes()).hexdigest()
            for path in paths
            if (path == self.file.path or self.file.owner(path)) and path.is_file()
        }


def _execute(file: CaseFile) -> ModuleType:
    """As a module of its package, if it is in one. Its project comes before any installed copy."""
    folder = _above_packages(file.path.parent, file.tree)
    packages = file.path.parent.relative_to(folder).parts
    sys.path[:0] = map(str, dict.fromkeys((folder, file.project, file.project / "src")))
    if packages:
        importlib.import_module(".".join(packages))
    name = ".".join([*packages, re.sub(r"\W", "_", file.path.stem)])
    while name in sys.modules:
        name += "_"
    loader = SourceFileLoader(name, str(file.path))
    spec = importlib.util.spec_from_file_location(name, file.path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not from cached bytecode, which misses an edit of the same length within a second.
    exec(loader.source_to_code(file.path.read_bytes(), str(file.path)), vars(module))
    return module
