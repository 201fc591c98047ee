"""Reading text files, and the size limit and error handling that all file readers use."""

import contextlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxrisk.core.errors import InputError

MAX_BYTES = 2**29
"""The size limit of an input file, both before and after decompression."""

_READ_ERRORS: tuple[type[Exception], ...] = (
    OSError,
    ImportError,
    EOFError,
    ValueError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_text(path: Path) -> str:
    """Return the text of a file, decompressed according to its suffix, with LF line endings.

    Raises:
      InputError: If the file is unreadable, is larger than `MAX_BYTES` or is not text.
    """
    from bs4.dammit import UnicodeDammit

    data = _read_bytes(path)
    if not data:
        return ""
    # A byte-order mark takes precedence. Otherwise these encodings are tried in order.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    # Replacement characters could merge two different labels.
    if decoded.contains_replacement_characters or "\0" in (decoded.unicode_markup or ""):
        raise InputError(f"{path} is not text in a known encoding; save it as UTF-8")
    return io.StringIO(decoded.unicode_markup, newline=None).read()


def check_file_size(path: Path, byte_count: int) -> None:
    """Raise InputError if `byte_count`, the size of the contents of `path`, exceeds the limit."""
    if byte_count > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_BYTES >> 20} MiB when uncompressed")


def check_archive_size(path: Path) -> None:
    """Raise InputError if the members of the zip archive `path` together exceed the size limit."""
    with zipfile.ZipFile(path) as archive:
        check_file_size(path, sum(member.file_size for member in archive.infolist()))


@contextlib.contextmanager
def wrap_read_errors(path: Path, *library_errors: type[Exception]) -> Iterator[None]:
    """Convert a failure to read `path`, or any of `library_errors`, to an InputError."""
    error_types = _READ_ERRORS + library_errors
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}") from None


def _read_bytes(path: Path) -> bytes:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    compression = infer_compression(path.name)
    # zipfile raises RuntimeError for an encrypted member or an unsupported compression method.
    with wrap_read_errors(path, RuntimeError):
        check_file_size(path, path.stat().st_size)
        if compression == "zip":
            _check_single_member(path)
        # `fsspec.open` would parse the path as a URL or a chain of them, and cannot read a pipe.
        with path.open("rb") as file, compr[compression](file, mode="r") as stream:
            data = stream.read(MAX_BYTES + 1)
    check_file_size(path, len(data))
    return data


def _check_single_member(path: Path) -> None:
    """Raise InputError unless the zip archive has one member: fsspec would ignore any others."""
    with zipfile.ZipFile(path) as archive:
        member_count = len(archive.namelist())
    if member_count != 1:
        raise InputError(
            f"{path} must contain exactly one file, but has {member_count}; extract the one to read"
        )
