"""Where the Unix sockets go."""

import os
import tempfile
from pathlib import Path


def runtime_folder() -> Path:
    folder = Path(os.environ.get("SECOC_RUNTIME_DIR") or Path(tempfile.gettempdir(), f"secoc-{os.getuid()}"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid() or folder.stat().st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}; remove it, or set SECOC_RUNTIME_DIR")
    return folder


def hub_path() -> Path:
    return Path(os.environ.get("SECOC_SOFTCAN") or runtime_folder() / "softcan.sock")
