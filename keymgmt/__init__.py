"""Keys: HSMs, stores, entropy and the key protocol. What is exported here is for plug-ins."""

from keymgmt.entropy.sources import EntropySource
from keymgmt.hsm import Hsm, HsmError, Key, KeyLostError, Use

__all__ = ["EntropySource", "Hsm", "HsmError", "Key", "KeyLostError", "Use", "check_backend"]


def check_backend(hsm: Hsm) -> None:
    """Run the contract that every back end must meet. Raises HsmError naming the broken rule."""
    from keymgmt.hsm.contract import RULES

    for rule in RULES:
        rule(hsm)
