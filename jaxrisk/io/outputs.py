"""Transactional replacement of a command's output files, which never overwrites a user's file.

`DIR/.jaxrisk/NAME.json` is a manifest with the SHA-256 of every file that the output set NAME last
wrote. New files are staged beside it, and renaming the staging directory commits them. If the
process is killed before it has installed a committed set, the next command finishes installing it.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from jaxrisk.core.errors import InputError
from jaxrisk.core.files import make_directory, wrap_write_errors, write_atomically

STATE_DIRECTORY = ".jaxrisk"
STAGED_MANIFEST = "manifest.json"


class _Manifest(NamedTuple):
    hashes: dict[str, str]
    """The SHA-256 of every file, by relative path."""
    attributes: dict[str, Any]


class OutputSet:
    """The files that one command writes to a directory, which are replaced together.

    Args:
      directory: The output directory.
      name: Distinguishes this set from those of other commands in the same directory.
      file_names: Every relative path that the command may write. The file at index 0 is removed
        before the others and written after them, so it never coexists with files of another run.
      inputs: Paths that the command reads, which are never replaced.
    """

    def __init__(
        self, directory: Path, name: str, file_names: Sequence[str], inputs: Iterable[Path] = ()
    ) -> None:
        self.directory = directory
        self._file_names = file_names
        self._input_paths = [path for path in inputs if os.path.isfile(path)]  # noqa: PTH113
        state_directory = directory / STATE_DIRECTORY
        self._manifest_path = state_directory / f"{name}.json"
        self._staging_directory = state_directory / f"{name}.staging"
        self._committed_directory = state_directory / f"{name}.committed"
        self._lock = filelock.FileLock(state_directory / f"{name}.lock")

    @property
    def is_recorded(self) -> bool:
        """Whether the directory has a manifest for this set."""
        return self._manifest_path.exists()

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the last call of `replace_files` recorded."""
        return _read_manifest(self._manifest_path).attributes

    def finish_pending_replacement(self) -> None:
        """Finish a replacement that was committed and then interrupted, if there is one."""
        with wrap_write_errors(self.directory):
            if self._committed_directory.exists():
                with self._lock:
                    self._install_committed_files()

    def check_writable(self) -> None:
        """Raise InputError if writing the set would fail or overwrite a user's file.

        Call it before the computation, so that no result is lost.
        """
        self.finish_pending_replacement()
        with wrap_write_errors(self.directory):
            self._list_replaceable_files(_read_manifest(self._manifest_path).hashes)
        for parent in {(self.directory / name).parent for name in self._file_names}:
            make_directory(parent if os.path.lexists(parent) else self.directory)

    def remove_if_unedited(self) -> None:
        """Delete the recorded files, which are outdated, unless the user has edited one of them."""
        with contextlib.suppress(InputError):
            if self.is_recorded:
                self.check_writable()
                with self.replace_files():
                    pass  # The new set is empty.

    def adopt_files(self, file_names: Iterable[str]) -> None:
        """Record existing files in the manifest, as if this set had written them."""
        manifest = _read_manifest(self._manifest_path)
        manifest.hashes.update({name: _hash_file(self.directory / name) for name in file_names})
        make_directory(self._manifest_path.parent)
        _write_manifest(self._manifest_path, manifest)

    @contextlib.contextmanager
    def replace_files(self, **attributes: Any) -> Iterator[Path]:
        """Yield an empty staging directory, whose files replace the whole set on a normal exit.

        Args:
          **attributes: JSON-serializable values to record in the manifest.

        Raises:
          InputError: If writing fails or would overwrite a user's file.
        """
        staging_directory = self._staging_directory
        make_directory(self._manifest_path.parent)
        with wrap_write_errors(self.directory), self._lock:
            self._install_committed_files()
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            try:
                yield staging_directory
                hashes = {
                    name: _hash_file(staging_directory / name)
                    for name in self._file_names
                    if (staging_directory / name).exists()
                }
                _write_manifest(staging_directory / STAGED_MANIFEST, _Manifest(hashes, attributes))
                staging_directory.rename(self._committed_directory)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
            try:
                self._install_committed_files()
            except KeyboardInterrupt:
                self._install_committed_files()
                raise

    def _install_committed_files(self) -> None:
        """Move the committed files to the output directory. This is safe to repeat at any point."""
        committed_directory = self._committed_directory
        new_manifest_path = committed_directory / STAGED_MANIFEST
        if new_manifest_path.exists():
            names = list(_read_manifest(new_manifest_path).hashes)
            pending = [name for name in reversed(names) if (committed_directory / name).exists()]
            installed = set(names) - set(pending)
            try:
                # The empty hash marks a file that the old manifest does not record.
                hashes = dict.fromkeys(pending, "") | _read_manifest(self._manifest_path).hashes
                outdated = self._list_replaceable_files(hashes, excluded=installed)
            except InputError as error:
                raise InputError(
                    f"{error}. The new outputs wait in {committed_directory}"
                ) from None
            # The first pending file is replaced atomically instead of being deleted first, so the
            # file of a single-file set always exists.
            for name in outdated:
                if name not in pending[:1]:
                    (self.directory / name).unlink()
            for name in pending:
                (self.directory / name).parent.mkdir(exist_ok=True)
                (committed_directory / name).replace(self.directory / name)
            new_manifest_path.replace(self._manifest_path)
        shutil.rmtree(committed_directory, ignore_errors=True)

    def _list_replaceable_files(
        self, hashes: Mapping[str, str], excluded: Collection[str] = ()
    ) -> list[str]:
        """Return the set's existing files, except those in `excluded`.

        Raises:
          InputError: If one of them is an input, or does not have its hash in `hashes`.
        """
        names = [
            name
            for name in dict.fromkeys([*self._file_names, *hashes])
            if name not in excluded and os.path.lexists(self.directory / name)
        ]
        for name in names:
            path = self.directory / name
            is_regular_file = path.is_file() and not path.is_symlink()
            if is_regular_file and any(map(path.samefile, self._input_paths)):
                reason = "is an input of this command"
            elif not is_regular_file or not hashes.get(name):
                reason = "is not recorded as an output of jaxrisk"
            elif _hash_file(path) != hashes[name]:
                reason = "was edited after jaxrisk wrote it"
            else:
                continue
            raise InputError(
                f"{path} {reason}, so it will not be replaced; move it, or choose another output "
                "directory"
            )
        return names


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(path: Path) -> _Manifest:
    """Read a manifest, dropping any path that leads outside the output directory.

    Returns an empty manifest if the file is missing or malformed.
    """
    try:
        document = json.loads(path.read_bytes())
        hashes = {
            name: digest
            for name, digest in document["files"].items()
            if not (Path(name).anchor or ".." in Path(name).parts)
        }
        return _Manifest(hashes, dict(document["attributes"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return _Manifest({}, {})


def _write_manifest(path: Path, manifest: _Manifest) -> None:
    document = {"files": manifest.hashes, "attributes": manifest.attributes}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document, indent=1))
