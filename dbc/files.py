"""Read the user's files within a size limit, and write ours so that a power cut cannot tear them."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dbc.errors import InputError, SecocError

_ADVICE = {
    errno.EACCES: "check its owner and mode",
    errno.EIO: "check the disk",
    errno.ENOSPC: "free some space",
    errno.EROFS: "mount it writable",
}


def read_text(
    path: Path,
    limit: int,
    encoding: str = "utf-8-sig",
    errors: str = "replace",
    *,
    if_binary: str = "save it as UTF-8 text",
) -> str:
    """With any line ending. Bytes that do not decode become U+FFFD, for the caller to judge."""
    try:
        with path.open(encoding=encoding, errors=errors) as file:
            text = file.read(limit + 1)
    except LookupError:
        raise InputError(f"{path}: {encoding!r} is no text encoding; try utf-8, cp1252 or gbk") from None
    except UnicodeError:
        raise InputError(f"{path}: is not {encoding} text; name its encoding") from None
    except (OSError, ValueError) as error:
        raise InputError(cannot("read", path, error)) from None
    if len(text) > limit:
        raise InputError(f"{path}: larger than the limit of {limit:,} bytes; is it the right file?")
    if "\0" in text:
        raise InputError(f"{path}: binary or UTF-16; {if_binary}")
    if not text.strip():
        raise InputError(f"{path}: the file is empty; restore it, or name another")
    return text


def cannot(verb: str, path: Path, error: Exception) -> str:
    advice = _ADVICE.get(getattr(error, "errno", 0), "check the path")
    return f"{path}: cannot {verb} it: {describe(error)}; {advice}"


def describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft that takes the place of `path`, or of its link's target, once it is whole and on disk."""
    if path.is_symlink() and os.path.islink(os.path.realpath(path)):
        raise SecocError(f"{path}: its links go round in a circle; remove it")
    if path.exists() and not path.is_file():  # a pipe or /dev/null cannot be renamed over
        yield path
        return
    path = path.resolve() if path.is_symlink() else path
    draft = path.with_name(f".new-{path.name}")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        flush(draft)
        os.replace(draft, path)
        flush(path.parent)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SecocError(cannot("write", path, error)) from None
    finally:
        with suppress(OSError):  # on a disk that has failed, this fails too
            if draft.exists():
                draft.unlink()


def write_bytes(path: Path, content: bytes, mode: int = 0o666) -> None:
    with (
        replacing(path) as draft,
        open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
    ):
        file.write(content)


def keep_out_of_git(folder: Path, patterns: Sequence[str]) -> None:
    """Add the patterns that the folder's .gitignore lacks."""
    path = folder / ".gitignore"
    text = path.read_bytes() if path.exists() else b""
    lines = text.splitlines()
    if b"*" not in lines and (lacking := [each for each in map(os.fsencode, patterns) if each not in lines]):
        mode = path.stat().st_mode & 0o777 if path.exists() else 0o600
        write_bytes(path, b"\n".join([*lines, *lacking, b""]), mode)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
