"""Open a back end by its name."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keymgmt.hsm import Hsm, HsmError
from keymgmt.plugins import load_plugin

_BUILT_IN = {
    "cryptography": "keymgmt.hsm.openssl:OpensslHsm",
    "pycryptodome": "keymgmt.hsm.pycryptodome:PycryptodomeHsm",
    "pkcs11": "keymgmt.hsm.pkcs11:Pkcs11Hsm",
    "tpm": "keymgmt.hsm.tpm:TpmHsm",
}
CHIPS = ("pkcs11", "tpm")  # they may be slow, and any thread may call them


def backend_names() -> list[str]:
    from importlib.metadata import entry_points

    return [*_BUILT_IN, *sorted(entry_points(group="secoc.hsm").names)]


def open_hsm(backend: str, options: Mapping[str, Any] | None = None, folder: Path = Path()) -> Hsm:
    if target := _BUILT_IN.get(backend.lower()):
        module, _, name = target.partition(":")
        try:
            kind = getattr(importlib.import_module(module), name)
        except ImportError as error:
            raise HsmError(f"{error}; install secoc with its [{backend}] extra") from None
    else:
        kind = load_plugin("secoc.hsm", backend, "HSM back end", list(_BUILT_IN))
    hsm: Hsm = kind(options or {}, folder)
    return hsm
