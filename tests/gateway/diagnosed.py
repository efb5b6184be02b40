"""A vehicle with guarded diagnostics, its testers' certificates, and ISO-TP ends that run on a test's clock."""

import datetime
import os
from functools import cache

import isotp
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dbc.config.load import load_vehicle
from dbc.frames import FD_FLAGS, with_flag
from gateway.daemons.examiner import Authority
from gateway.routing.table import build_table
from tests.ecu import Ecu
from tests.support import cli, message

TODAY = datetime.datetime.now(datetime.UTC)
CHASSIS = """BU_: Brake Sensor
BO_ 256 Wheels: 4 Sensor
 SG_ Speed : 0|16@1+ (0.01,0) [0|655.35] "km/h" Brake
 SG_ Gear : 16|2@1+ (1,0) [0|3] "" Brake
BA_ "GenMsgCycleTime" BO_ 256 10;
VAL_ 256 Gear 0 "Park" 1 "Drive";
"""
ROLES = """
[diagnostics]
ca = "ca.pem"
barred = ["0B:AD"]
[diagnostics.roles.workshop]
services = [0x10, 0x11, 0x14, 0x2E, 0x31, 0x34, 0x36, 0x37]
only_while = { "chassis/Wheels.Speed" = 0 }
[diagnostics.roles.coder]
services = [0x2E, 0x31]
identifiers = [0xF190]
routines = [0x0203]
"""
IDS = {11: (0x7E0, 0x7E8, 0x7DF), 29: (0x18DA10F1, 0x18DAF110, 0x18DB33F1)}
LOGIN = 0x710, 0x718
FD = "data_bitrate = 2_000_000"


def name_of(common, *units):
    attributes = [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, unit) for unit in units]
    return x509.Name([*attributes, x509.NameAttribute(NameOID.COMMON_NAME, common)])


@cache
def key_of(name, curve=ec.SECP256R1):
    return ec.generate_private_key(curve())


def certificate(
    *units, name="garage", days=(-1, 9), issuer="CA", signer=None, serial=7, key=None, extensions=None
):
    start, end = (TODAY + datetime.timedelta(each) for each in days)
    public = (key or key_of(name)).public_key()
    builder = x509.CertificateBuilder(name_of(issuer), name_of(name, *units), public, serial, start, end)
    for extension in (
        [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])] if extensions is None else extensions
    ):
        builder = builder.add_extension(extension, critical=True)
    return builder.sign(key_of(signer or issuer), hashes.SHA256()).public_bytes(serialization.Encoding.DER)


def proof_of(challenge, name="garage"):
    return key_of(name).sign(challenge, ec.ECDSA(hashes.SHA256()))


def field(data):
    return len(data).to_bytes(2) + data


def write_diagnosed(folder, bits=11, obd="", chassis="", more="", roles=ROLES):
    request, answer, _ = IDS[bits]
    ca = certificate(name="CA", days=(-9, 99), extensions=[x509.BasicConstraints(True, 0)])
    (folder / "ca.pem").write_bytes(
        x509.load_der_x509_certificate(ca).public_bytes(serialization.Encoding.PEM)
    )
    (folder / "chassis.dbc").write_text(CHASSIS)
    (folder / "obd.dbc").write_text(message("Lamp", 0x300, 1, "Dongle", "Vector__XXX"))
    (folder / "vehicle.toml").write_text(f"""format = 2
key_service.node = "G"
gateway.node = "G"
nodes.G.uds_ids = [{LOGIN[0]}, {LOGIN[1]}]
nodes.Brake.uds_ids = [{request}, {answer}]
[buses.obd]
dbc = "obd.dbc"
{obd}
[buses.chassis]
dbc = "chassis.dbc"
timekeepers = ["Sensor"]
messages.Wheels.mac_bits = 56
{chassis}
[[routes]]
from = "obd"
to = "chassis"
action = "diagnose"
nodes = ["Brake"]
{more}
{roles}""")
    return folder / "vehicle.toml"


def certified(tmp_path, **files):
    path = write_diagnosed(tmp_path, **files)
    path.write_text(
        path.read_text()
        .replace('"ca.pem"', '"certificates/ca.pem"')
        .replace("mac_bits = 56", "timeout_ms = 1000")
    )
    cli("keys", "dev-ca", path, "-o", tmp_path / "certificates", "--tester", "garage=Workshop")
    cli("provision", path)
    return path


class Stack:
    """can-isotp's own logic, with no thread. `got` has each whole PDU."""

    def __init__(self, own_id, other_id, fd=False):
        self.own_id, self.other_id, self.flags = with_flag(own_id), with_flag(other_id), FD_FLAGS * fd
        self.sent, self.got, self._incoming = [], [], []
        self.layer = isotp.TransportLayerLogic(
            rxfn=lambda timeout: self._incoming.pop() if self._incoming else None,
            txfn=lambda frame: self.sent.append((self.own_id, bytes(frame.data), self.flags)),
            address=isotp.Address(txid=1, rxid=2),
            params={
                "can_fd": fd,
                "tx_data_length": 64 if fd else 8,
                "tx_data_min_length": 8,
                "max_frame_size": 10_000,
                "rx_flowcontrol_timeout": 10**9,
                "rx_consecutive_frame_timeout": 10**9,
                "logger_name": "secoc.core.carriers.segments",
                "wait_func": lambda seconds: None,
            },
        )

    def hear(self, can_id, data, flags):
        if can_id == self.other_id:
            self._incoming.append(isotp.CanMessage(2, len(data), data))
            self.layer.process()
            self.got += [bytes(pdu)] if (pdu := self.layer.recv()) else []

    def send(self, pdu):
        self.layer.stop_sending()
        self.layer.send(pdu)
        self.layer.process()

    def take(self):
        sent, self.sent = self.sent, []
        return sent


class AtOnce:
    def __init__(self, vehicle):
        self._authority, self.today = Authority(vehicle), TODAY

    def challenge(self):
        return os.urandom(32)

    def examine(self, claim, then):
        then(self._authority.verdict(claim, self.today))


class Workshop:
    """A tester, a gateway and the Brake. `on_chassis` has every frame that the gateway has sent there."""

    def __init__(self, path, open_gateway, bits=11, tester_fd=False, ecu_fd=False):
        self.vehicle = load_vehicle(path)
        self.gateway, self.audit, self.examiner = open_gateway(self.vehicle), [], AtOnce(self.vehicle)
        self.reload()
        request, answer, self.functional_id = IDS[bits]
        self.tester, self.login = Stack(request, answer, tester_fd), Stack(*LOGIN, tester_fd)
        self.brake, self.sensor = Stack(answer, request, ecu_fd), Ecu(self.vehicle, "Sensor")
        self.on_chassis, self.on_obd = [], []

    def reload(self):
        gateway = self.gateway
        gateway.router.load(
            build_table(self.vehicle.routes), gateway.station, self.examiner, self.audit.append
        )

    def settle(self):
        gateway = self.gateway
        while True:
            gateway.hear(*self.tester.take(), *self.login.take(), bus="obd")
            gateway.hear(*self.brake.take(), bus="chassis")
            gateway.timers.run(gateway.now)
            inward, outward = gateway.take("chassis"), gateway.take("obd")
            if not (inward or outward):
                return
            self.on_chassis += inward
            self.on_obd += outward
            for stack, frames in ((self.brake, inward), (self.tester, outward), (self.login, outward)):
                for frame in frames:
                    stack.hear(*frame)

    def wait(self, seconds):
        self.gateway.now += seconds
        self.settle()

    def drive(self, speed=0, gear=0):
        payload = round(100 * speed).to_bytes(2, "little") + bytes([gear, 0])
        self.gateway.hear(*self.sensor.send(payload, "Wheels"), bus="chassis")

    def raw(self, *frames, can_id=None):
        can_id = with_flag(can_id) if can_id else self.tester.own_id
        self.gateway.hear(*((can_id, data, FD_FLAGS * (len(data) > 8)) for data in frames), bus="obd")
        self.settle()

    def ask(self, request):
        """True if the request has reached the Brake, and else the gateway's code."""
        self.brake.got.clear()
        self.tester.got.clear()
        self.tester.send(request)
        self.settle()
        if self.brake.got:
            return (self.brake.got, self.tester.got) == ([request], [])
        ((negative, service, code),) = self.tester.got
        assert (negative, service) == (0x7F, request[0])
        return code

    def say(self, request):
        """To the gateway itself."""
        self.login.got.clear()
        self.login.send(request)
        self.settle()
        return self.login.got[-1] if self.login.got else None

    def offer(self, der):
        return self.say(b"\x29\x01\x00" + field(der) + field(b""))

    def prove(self, proof):
        return self.say(b"\x29\x03" + field(proof) + field(b""))

    def log_in(self, role="workshop"):
        assert self.prove(proof_of(self.offer(certificate(role))[5:37])) == b"\x69\x03\x12\0\0"
