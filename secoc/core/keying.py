"""How keys reach a sender or a receiver. Search for `rekey` to find every place where they change."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from keymgmt.hsm import Key

# A key, with one message's counter under it. That is a `Freshness`, or in the pump a handle to its own.
CountedKey = tuple[Key, Any]


@dataclass(frozen=True, repr=False)
class Keying:
    """The keys of one end. It is replaced whole, and never edited. A sender uses the first key."""

    keys: tuple[CountedKey, ...] = ()  # the likeliest first
    lacking: Literal["no_key", "no_sync"] = "no_key"  # why, if there are none
    unbroken_s: float = math.inf  # once its time is in doubt, the message goes on only with shorter gaps


NO_KEYS = Keying()
