"""What can a store's token or TPM do, and which keys pass through memory with it?"""

import os
import shlex
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from dbc.errors import SecocError
from dbc.model import SERVICE, Vehicle
from keymgmt.hsm import KEY_BYTES, Hsm, Use
from keymgmt.hsm.backends import CHIPS, open_hsm
from keymgmt.hsm.tpm import DEFAULT_DEVICE, SEALED
from keymgmt.storage.folder import hsm_settings
from secoc_tools.doctor.finding import Finding

if TYPE_CHECKING:
    from keymgmt.hsm.pkcs11_abilities import Abilities

_IN_MEMORY = "device and static keys stay inside, and the storage key and session keys are in memory"
_SEALING = "does no AES-CBC; it seals the keys on disk, and all of them are in memory while the node runs"
_MECHANISMS = {
    "cmac": "CMAC",
    "key_wrap": "key wrap",
    "gcm": "GCM",
    "cbc": "CBC",
    "ecb": "ECB",
    "key_generation": "key generation",
    "rsa_transport": "RSA-OAEP wrapping",
}


def examine_chips(vehicle: Vehicle, owner: str) -> Iterator[Finding]:
    settings, subject = hsm_settings(vehicle, owner), f"token {owner}"
    backend = settings.backend.lower()
    if backend not in CHIPS:
        return
    mend = f"ls -l {shlex.quote(str(settings.options.get('device', DEFAULT_DEVICE)))}"
    if backend == "pkcs11":
        mend = (
            f"pkcs11-tool --list-mechanisms --module {shlex.quote(str(settings.options.get('module', '')))}"
        )
    try:
        with closing(open_hsm(backend, settings.options, vehicle.path.parent)) as hsm:
            if backend == "tpm":
                record = hsm.store(os.urandom(KEY_BYTES), Use.MAC)  # the TPM itself keeps nothing of it
                how = _SEALING if record.startswith(SEALED) else f"does AES; {_IN_MEMORY}"
                yield Finding("ok", subject, f"a TPM 2.0 that {how}")
            else:
                yield from _token(vehicle, owner, _abilities(hsm), mend)
    except SecocError as error:
        yield Finding("problem", subject, str(error), mend)


def _abilities(hsm: Hsm) -> "Abilities":
    from keymgmt.hsm.pkcs11 import Pkcs11Hsm  # python-pkcs11 is an extra

    assert isinstance(hsm, Pkcs11Hsm)
    return hsm.token.abilities


def _token(vehicle: Vehicle, owner: str, abilities: "Abilities", mend: str) -> Iterator[Finding]:
    subject = f"token {owner}"
    has = [name for field, name in _MECHANISMS.items() if getattr(abilities, field)]
    lacks = [name for name in _MECHANISMS.values() if name not in has]
    text = f"has {', '.join(has) or 'no mechanism that secoc uses'}"
    if lacks:
        text += f"; lacks {', '.join(lacks)}"
    if not (abilities.holds_session_keys or abilities.cbc or abilities.ecb):
        yield Finding("problem", subject, f"{text}; it cannot hold a device key", mend)
        return
    chose_memory = hsm_settings(vehicle, owner).session_backend not in (None, "pkcs11")
    if chose_memory or not abilities.holds_session_keys:
        yield Finding("ok", subject, f"{text}; {_IN_MEMORY}")
    elif not abilities.gcm and _uses_gcm(vehicle, owner):
        yield Finding(
            "problem",
            subject,
            f'{text}; its messages need GCM, so set session_backend = "cryptography"',
            mend,
        )
    else:
        yield Finding("ok", subject, f"{text}; all keys stay inside, but derived ones pass through memory")


def _uses_gcm(vehicle: Vehicle, owner: str) -> bool:
    if owner == SERVICE:
        return False
    role = vehicle.role(owner)
    return any(message.layout.algorithm.needs_nonce for message in role.sends + role.receives)
