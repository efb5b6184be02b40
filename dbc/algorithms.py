"""The ways to make a tag. Code asks for a property, so that a new row here cannot pass for an old one."""

from enum import StrEnum
from typing import Self


class Algorithm(StrEnum):
    """A repeated nonce breaks one that `needs_nonce`, so its keys never outlive a sender's memory."""

    needs_nonce: bool
    encrypts: bool
    least_mac_bits: int
    usual_mac_bits: int

    CMAC = "cmac", False, False, 24, 64
    GMAC = "gmac", True, False, 96, 96
    GCM = "gcm", True, True, 96, 96

    def __new__(cls, name: str, *row: int) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.needs_nonce, member.encrypts = map(bool, row[:2])
        member.least_mac_bits, member.usual_mac_bits = row[2:]
        return member
