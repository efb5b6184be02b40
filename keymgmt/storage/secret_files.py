"""Keys, PINs and passphrases come from files, never from arguments, and errors never quote them."""

import os
import re
from pathlib import Path

from dbc.errors import InputError
from dbc.files import read_text
from dbc.limits import MAX_SECRET_BYTES


def read_key(path: Path) -> bytes:
    """An AES key in hex, with any spaces, colons or 0x."""
    digits = re.sub(r"0[xX]|[\s:,]", "", read_text(path, MAX_SECRET_BYTES))
    if not re.fullmatch(r"[0-9a-fA-F]*", digits):
        raise InputError(f"{path}: a key file holds hex digits and nothing else; remove the rest")
    if len(digits) not in (32, 48, 64):
        raise InputError(
            f"{path}: holds {len(digits)} hex digits, and an AES key has 32, 48 or 64; correct it"
        )
    return bytes.fromhex(digits)


def read_secret(folder: Path, file: str | None, credential: str | None) -> str | None:
    """From a file relative to `folder`, or from a systemd credential."""
    if credential:
        if "CREDENTIALS_DIRECTORY" not in os.environ:
            raise InputError(f"no systemd credential {credential!r}; add LoadCredential= to the unit")
        path = Path(os.environ["CREDENTIALS_DIRECTORY"], credential)
    elif file:
        path = folder / file
    else:
        return None
    secret = read_text(path, MAX_SECRET_BYTES).strip()
    if "\ufffd" in secret:
        raise InputError(f"{path}: not UTF-8 text; write the secret as text, for instance in base64")
    return secret
