"""Keys that are made without a running service, and so without its pool."""

import os

from keymgmt.hsm import KEY_BYTES, POOL_USE, Key
from keymgmt.session.issuer import Draw
from keymgmt.store import KeyStore


def draw_directly(store: KeyStore) -> Draw:
    """From the HSM if it makes keys, and else from the kernel."""

    def draw(count: int) -> list[Key]:
        hsm = store.session_hsm
        return [
            hsm.generate(POOL_USE) or hsm.import_key(os.urandom(KEY_BYTES), POOL_USE) for _ in range(count)
        ]

    return draw
