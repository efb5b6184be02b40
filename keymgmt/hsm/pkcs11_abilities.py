"""What a token's mechanisms let it do for us, and the attributes that our keys get."""

from typing import Any, NamedTuple, Self

from pkcs11 import Attribute, Mechanism, MechanismFlag

from keymgmt.hsm import Use

_WRAPPING = MechanismFlag.WRAP | MechanismFlag.UNWRAP


class Abilities(NamedTuple):
    cmac: bool
    key_wrap: bool
    gcm: bool
    cbc: bool
    ecb: bool
    key_generation: bool
    rsa_transport: bool

    @classmethod
    def of(cls, slot: Any) -> Self:
        listed = slot.get_mechanisms()
        rsa = {Mechanism.RSA_PKCS_KEY_PAIR_GEN, Mechanism.RSA_PKCS_OAEP} <= listed
        return cls(
            cmac=Mechanism.AES_CMAC in listed,
            key_wrap=Mechanism.AES_KEY_WRAP in listed,
            gcm=Mechanism.AES_GCM in listed,
            cbc=Mechanism.AES_CBC in listed,
            ecb=Mechanism.AES_ECB in listed,
            key_generation=Mechanism.AES_KEY_GEN in listed,
            rsa_transport=rsa and _WRAPPING in slot.get_mechanism_info(Mechanism.RSA_PKCS_OAEP).flags,
        )

    @property
    def holds_session_keys(self) -> bool:
        return self.cmac and self.key_wrap

    @property
    def makes_keys(self) -> bool:
        """A key that is made inside is of use only if it can be wrapped there."""
        return self.holds_session_keys and self.key_generation

    def needs_modes(self, use: Use) -> bool:
        """Whether a stored key is plain AES to the token, with CMAC or key wrap done around it."""
        return not (self.cmac if use is Use.MAC else self.holds_session_keys)


def template(
    use: Use, *, wrappable: bool = False, exportable: bool = False, key_id: str = "", modes: bool = False
) -> dict[Attribute, Any]:
    """A key with an id is a token object."""
    return {
        Attribute.TOKEN: bool(key_id),
        Attribute.ID: bytes.fromhex(key_id),
        Attribute.LABEL: "secoc",
        Attribute.PRIVATE: True,
        Attribute.SENSITIVE: not exportable,
        Attribute.EXTRACTABLE: wrappable or exportable,
        Attribute.SIGN: Use.MAC in use and not modes,
        Attribute.VERIFY: False,
        Attribute.ENCRYPT: Use.AEAD in use or modes,
        Attribute.DECRYPT: Use.AEAD in use or (modes and Use.WRAP in use),
        Attribute.WRAP: Use.WRAP in use and not modes,
        Attribute.UNWRAP: Use.WRAP in use and not modes,
    }
