"""Move a key into a token under a one-off RSA key, so that it never passes through memory.

Making that RSA key takes a token up to many seconds, in which its module answers no other call of the same
process. So a child process makes it and unwraps, and the two exchange lines of JSON.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from pkcs11 import Attribute, KeyType, Mechanism, MechanismFlag, ObjectClass

from keymgmt.hsm import HsmError, Use
from keymgmt.hsm.pkcs11_abilities import template
from keymgmt.hsm.pkcs11_token import Token

WrapUnder = Callable[[dict[Attribute, Any]], bytes]  # given a public key's template

_RSA_BITS = 2048


def transport(target: Token, use: Use, wrap_under: WrapUnder) -> str:
    """Returns the id of the new token object."""
    key_id = os.urandom(16).hex()
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, bufsize=0) as child:
        assert child.stdin and child.stdout
        _say(child.stdin, login=target.login, use=use.value, key_id=key_id)
        public = _hear(child.stdout)
        wrapped = wrap_under(
            {
                Attribute.CLASS: ObjectClass.PUBLIC_KEY,
                Attribute.KEY_TYPE: KeyType.RSA,
                Attribute.MODULUS: bytes.fromhex(public["modulus"]),
                Attribute.PUBLIC_EXPONENT: bytes.fromhex(public["exponent"]),
                Attribute.WRAP: True,
            }
        )
        _say(child.stdin, wrapped=wrapped.hex())
        _hear(child.stdout)
    return key_id


def _receive(parent_says: IO[bytes], parent_hears: IO[bytes]) -> None:
    order = _hear(parent_says)

    def unwrap(session: Any) -> None:
        wrapping = MechanismFlag.WRAP | MechanismFlag.UNWRAP
        public, private = session.generate_keypair(KeyType.RSA, _RSA_BITS, capabilities=wrapping)
        modulus, exponent = public[Attribute.MODULUS], public[Attribute.PUBLIC_EXPONENT]
        _say(parent_hears, modulus=modulus.hex(), exponent=exponent.hex())
        private.unwrap_key(
            ObjectClass.SECRET_KEY,
            KeyType.AES,
            bytes.fromhex(_hear(parent_says)["wrapped"]),
            mechanism=Mechanism.RSA_PKCS_OAEP,
            template=template(Use(order["use"]), key_id=order["key_id"]),
        )

    token = Token.acquire(*order["login"])
    try:
        token.call("moving a device key (CKM_RSA_PKCS_OAEP)", unwrap)
    finally:
        token.release()  # which destroys the RSA key


def _say(pipe: IO[bytes], **fields: object) -> None:
    with suppress(BrokenPipeError):  # the next `_hear` says so
        pipe.write(json.dumps(fields).encode() + b"\n")


def _hear(pipe: IO[bytes]) -> dict[str, Any]:
    line = pipe.readline()
    fields: dict[str, Any] = json.loads(line) if line else {"error": "the process that moves a key has ended"}
    if "error" in fields:
        raise HsmError(fields["error"])
    return fields


if __name__ == "__main__":
    with open(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)  # some modules print
        try:
            _receive(sys.stdin.buffer, answers)
            _say(answers)
        except HsmError as error:
            _say(answers, error=str(error))
