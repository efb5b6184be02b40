"""A workshop's session with udsoncan, on any connection."""

import random
import time
from contextlib import suppress

import pytest
import udsoncan
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from udsoncan.client import Client
from udsoncan.exceptions import NegativeResponseException

from tests.support import frame, until

BLOCK_BYTES = 4093
_VIN = b"SECOC000000000001"


class Bootloader:
    def __init__(self, receive, send):
        self._receive, self._send = receive, send
        self.flash, self.resets = bytearray(), 0

    def run(self):
        with suppress(Exception):  # its connection has closed
            while True:
                if request := self._receive():
                    self._send(self._answer(request))

    def _answer(self, request):
        self.resets += request[0] == 0x11
        self.flash += request[2:] if request[0] == 0x36 else b""
        more = {0x22: request[1:] + _VIN, 0x34: b"\x20" + (BLOCK_BYTES + 2).to_bytes(2), 0x37: b""}
        return bytes([request[0] + 0x40]) + more.get(request[0], request[1:2])


def uds_client(connection):
    config = {"request_timeout": 10, "p2_timeout": 10, "data_identifiers": {0xF190: udsoncan.AsciiCodec(17)}}
    return Client(connection, config=config)


def log_in(client, vehicle):
    stem = vehicle.with_name("certificates") / "tester-garage"
    certificate = x509.load_pem_x509_certificate(stem.with_suffix(".pem").read_bytes())
    key = serialization.load_pem_private_key(stem.with_suffix(".key").read_bytes(), None)
    offer = client.verify_certificate_unidirectional(0, certificate.public_bytes(serialization.Encoding.DER))
    client.proof_of_ownership(key.sign(offer.service_data.challenge_server, ec.ECDSA(hashes.SHA256())))


def refusal_of(request, *arguments):
    try:
        request(*arguments)
    except NegativeResponseException as error:
        return error.response.code
    return None


def flash_through_the_guard(vehicle, to_gateway, to_ecu, wheels, bootloader, size):
    """`wheels` is the task that sends the speed. Returns the seconds that the download took."""
    image = random.Random(1).randbytes(size)
    with uds_client(to_gateway) as gateway, uds_client(to_ecu) as ecu:
        assert ecu.read_data_by_identifier_first(0xF190) == _VIN.decode()
        assert refusal_of(ecu.ecu_reset, 1) == 0x34
        log_in(gateway, vehicle)
        until(lambda: refusal_of(ecu.request_download, udsoncan.MemoryLocation(0, size, 32, 32)) is None)
        start = time.monotonic()
        for number, at in enumerate(range(0, size, BLOCK_BYTES), 1):
            ecu.transfer_data(number % 256, image[at : at + BLOCK_BYTES])
        ecu.request_transfer_exit()
        seconds = time.monotonic() - start
        wheels.modify_data(frame(0x100, b"\x10\x27\1\0"))
        until(lambda: refusal_of(ecu.request_transfer_exit) == 0x22)
        with pytest.raises(NegativeResponseException, match="ConditionsNotCorrect"):
            ecu.ecu_reset(1)
    assert (bootloader.flash, bootloader.resets) == (image, 0)
    return seconds
