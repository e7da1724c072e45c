"""Turns the paths on a command line into jobs, each with one input and one output."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bitfold.coding.container import MAGIC
from bitfold.commands.options import STANDARD_STREAM
from bitfold.errors import ConfigError, InputError, OutputError, wrap_write_errors
from bitfold.file_io.paths import expand_user_path, is_partial
from bitfold.file_io.permissions import FileStatus, copy_attributes, read_status

SUFFIX = ".bf"


@dataclass(frozen=True)
class Job:
    """One input and the path of its output."""

    source: Path | None  # None: stdin.
    target: Path | None  # None: stdout.
    is_explicit: bool = False  # True: the user gave `target`, so it is never adjusted.
    in_tree: bool = False
    is_link: bool = False  # True: `source` is a symbolic link, which is copied as it is.

    @property
    def name(self) -> str:
        """The input's name in messages."""
        return "stdin" if self.source is None else str(self.source)


class JobPlanner:
    """Chooses output paths and mirrors directories, which get their permissions and times on exit.

    Args:
        output: The argument of -o, if any.
        compressing: Whether the command is `compress`.
        recursive: Whether -r is set.
        report_failure: Called with the name of each input that is rejected, and the reason.
    """

    def __init__(
        self,
        output: str | None,
        *,
        compressing: bool,
        recursive: bool,
        report_failure: Callable[[str, Exception | str], None],
    ) -> None:
        self._to_stdout = output == STANDARD_STREAM
        self._output = None if output is None or self._to_stdout else expand_user_path(output)
        self._has_trailing_slash = output is not None and output.endswith(("/", os.sep))
        self._compressing, self._recursive, self._report_failure = (
            compressing,
            recursive,
            report_failure,
        )
        self._mirrors: list[tuple[Path, FileStatus]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for directory, source_status in reversed(self._mirrors):
            copy_attributes(directory, source_status)

    def plan_jobs(self, inputs: Sequence[str]) -> Iterator[Job]:
        """Yield a job for each of `inputs`, or for each file under it, creating output directories.

        Raises:
            InputError: An input's name is empty.
            OutputError: The output directory cannot be created.
            ConfigError: There are several inputs, and the output is not a directory.
        """
        output, has_several_inputs = self._output, len(inputs) > 1
        if "" in inputs:  # `Path` would read it as the working directory.
            raise InputError("an input's name is empty")
        if output and (has_several_inputs if self._recursive else self._has_trailing_slash):
            if os.path.lexists(output) and not output.is_dir():
                raise OutputError(f"{output} exists, and is not a directory")
            with wrap_write_errors(output):
                output.mkdir(parents=True, exist_ok=True)
        if has_several_inputs and output and not output.is_dir():
            raise ConfigError(
                f"with several inputs, -o must be '-' or an existing directory: {output}"
            )
        for name in inputs or [STANDARD_STREAM]:
            if name == STANDARD_STREAM:
                yield Job(None, output, is_explicit=True)
                continue
            source = Path(name)
            try:
                is_directory = stat.S_ISDIR(source.stat().st_mode)
                if is_directory and self._recursive:
                    yield from self._plan_nonempty_tree(source, has_several_inputs)
                elif self._to_stdout:
                    yield Job(source, None)
                elif output is None:
                    yield Job(source, self._get_default_output(source))
                elif self._has_trailing_slash or output.is_dir():
                    yield Job(source, output / self._get_default_output(source).name)
                else:
                    yield Job(source, output, is_explicit=True)
            except (InputError, OutputError, OSError) as error:
                self._report_failure(str(source), error)

    def _get_default_output(self, source: Path) -> Path:
        if source.name in ("", ".."):
            source = source.resolve()
        if self._compressing and source.name:
            return source.with_name(source.name + SUFFIX)
        if not is_compressed(source):
            raise InputError(
                f"its name does not end in {SUFFIX}, so name the output with -o"
                if source.name
                else "name the output with -o"
            )
        return source.with_name(source.name.removesuffix(SUFFIX))

    def _plan_nonempty_tree(self, root: Path, has_several_inputs: bool) -> Iterator[Job]:
        """Like `_plan_tree`, but raise `InputError` if there is no file to verify or restore."""
        job = None
        for job in self._plan_tree(root, has_several_inputs):
            yield job
        if job is not None or self._compressing or is_compressed(root):
            return
        # `compress -r` mirrors a tree without files too, and -o restores that mirror.
        if self._output is None or any(not path.is_dir() for path in root.rglob("*")):
            raise InputError(f"it holds no {SUFFIX} file")

    def _plan_tree(self, root: Path, has_several_inputs: bool) -> Iterator[Job]:
        if self._to_stdout:
            yield from self._traverse_tree(root, None, None)
            return
        # As with gzip, a tree that is not called X.bf is restored in place.
        mirror = (
            self._get_default_output(root) if self._compressing or is_compressed(root) else root
        )
        if self._output is not None:
            mirror = self._output / mirror.resolve().name if has_several_inputs else self._output
        if not (mirror.is_dir() and (mirror.samefile(root) or mirror == self._output)):
            self._create_mirror(
                mirror, root
            )  # A directory that the user created keeps its permissions.
        yield from self._traverse_tree(root, mirror, mirror.stat())

    def _traverse_tree(
        self, root: Path, mirror: Path | None, mirror_status: os.stat_result | None
    ) -> Iterator[Job]:
        is_separate_mirror = mirror is not None and not mirror.samefile(root)
        pending = [(root, mirror)]
        while pending:
            directory, target = pending.pop()
            try:
                if is_separate_mirror and target and directory != root:
                    self._validate_mirror_entry(target, is_file=False)
                    self._create_mirror(target, directory)
                paths = sorted(path for path in directory.iterdir() if not is_partial(path))
                entries = [(path, path.lstat()) for path in paths]
            except (OutputError, OSError) as error:
                self._report_failure(str(directory), error)
                continue
            subdirectories = []
            for path, status in entries:
                if stat.S_ISDIR(status.st_mode):
                    if not (mirror_status and os.path.samestat(status, mirror_status)):
                        subdirectories.append((path, target and target / path.name))
                    continue
                try:
                    job = self._plan_tree_entry(path, status, target, is_separate_mirror)
                except (InputError, OutputError, OSError) as error:
                    self._report_failure(str(path), error)
                    continue
                if job:
                    yield job
            pending += reversed(subdirectories)

    def _plan_tree_entry(
        self, path: Path, status: os.stat_result, directory: Path | None, is_separate_mirror: bool
    ) -> Job | None:
        """Return the job for `path`, or None if it needs none. Raise an error if it is rejected."""
        is_link = stat.S_ISLNK(status.st_mode)
        # In place, `compress` reads only originals, and `decompress` only compressed files.
        is_in_place = not is_separate_mirror and not (self._compressing and self._to_stdout)
        if is_in_place and is_compressed(path) == self._compressing:
            if self._compressing and stat.S_ISREG(status.st_mode) and _is_foreign(path):
                raise InputError(
                    f"not taken: its name ends in {SUFFIX}, and it is not a bitfold file: "
                    "pass another directory as -o"
                )
            return None
        if is_link and is_compressed(path):  # A mirror could not tell it from a compressed file.
            raise InputError(f"not taken: it is a symbolic link whose name ends in {SUFFIX}")
        if is_link and directory is None:
            raise InputError("not taken: it is a symbolic link, which stdout cannot hold")
        if not (is_link or stat.S_ISREG(status.st_mode)):
            raise InputError("not taken: it is not a regular file")
        if not (is_link or self._compressing or is_compressed(path)):
            raise InputError(f"not taken: its name does not end in {SUFFIX}")
        if is_separate_mirror and directory:
            self._validate_mirror_entry(directory / path.name, is_file=not is_link)
        if is_link:
            return (
                Job(path, directory / path.name, in_tree=True, is_link=True)
                if is_separate_mirror and directory
                else None
            )
        return Job(
            path, directory and directory / self._get_default_output(path).name, in_tree=True
        )

    def _validate_mirror_entry(self, path: Path, *, is_file: bool) -> None:
        """Raise `OutputError` if two entries of a mirror would be restored under one name.

        Args:
            path: The path in the mirror of a new entry, without the suffix that a file gains.
            is_file: Whether that entry is a regular file, not a directory or a link.
        """
        other = path if is_file else path.with_name(path.name + SUFFIX)
        if not (self._compressing and os.path.lexists(other)):
            return
        if stat.S_ISREG(other.lstat().st_mode) != is_file:
            raise OutputError(
                f"{other} holds an entry of another type with the same name, and both could not "
                "be restored: move it out of the mirror"
            )

    def _create_mirror(self, mirror: Path, source: Path) -> None:
        """Create `mirror` as private as `source`, but writable by the owner until `__exit__`."""
        source_status = read_status(source)
        if mirror.is_symlink() or (mirror.exists() and not mirror.is_dir()):
            raise OutputError(f"{mirror} exists, and is not a directory")
        with wrap_write_errors(mirror):
            mirror.mkdir(0o700, parents=True, exist_ok=True)
        copy_attributes(mirror, source_status, source_status.effective_mode | 0o700)
        self._mirrors.append((mirror, source_status))


def is_compressed(path: Path) -> bool:
    """Return whether the name of `path` is a file name followed by `.bf`."""
    return path.name.endswith(SUFFIX) and path.name.removesuffix(SUFFIX) not in ("", ".", "..")


def _is_foreign(path: Path) -> bool:
    """Return whether the file `x.bf` is neither a bitfold file nor the output of a file `x`."""
    if path.with_name(path.name.removesuffix(SUFFIX)).is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) != MAGIC
