"""Copies of the files that releases have written, which lie in tests/vehicles."""

import shutil

from tests.support import ROOT


def unpacked(folder, *names):
    """Later ones are laid over earlier ones."""
    for name in names:
        shutil.copytree(ROOT / "tests" / "vehicles" / name, folder, dirs_exist_ok=True)
    (folder / "stores").rename(folder / "keys")
    for file in (*folder.glob("keys/*/*"), *folder.glob("*.keys")):
        file.chmod(0o600)
    return folder
