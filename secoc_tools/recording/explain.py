"""Why does this frame fail? Show what the receiver did, then try the usual integration mistakes."""

from collections.abc import Iterator
from dataclasses import dataclass
from hmac import compare_digest
from itertools import product
from typing import Any

from dbc import transport
from dbc.errors import InputError
from dbc.frames import ID_MASK, id_text, j1939_pgn
from dbc.layout import ByteOrder
from dbc.message import MULTIPLE, NONE, SESSION, SESSION_COUNTERS, Counters, Secured
from keymgmt.hsm import Key
from secoc.core.carriers.ends import VerifyingReceiver
from secoc.core.pdu import Codec
from secoc.core.verifier import Verdict, Verified, Verifier
from secoc_tools.recording.verify import Verification

_FAR_STEPS = 1 << 16
_NEAR_STEPS = 8
_BYTE_ORDERS: tuple[ByteOrder, ...] = ("big", "little")
_SYNC_FAILS = "the sync does not verify: the key differs, or the sync's data id or widths do"


@dataclass
class _Attempt:
    payload: bytes
    trailer: bytes
    can_id: int
    keys: list[tuple[Key, list[int]]]
    verified: bool = False


class _Witness(Verifier):
    attempts: list[_Attempt]
    reasons: list[str | None]

    def verify(self, payload: bytes, trailer: bytes, can_id: int, arrived: float) -> Verdict:
        sent, _ = self.codec.read_trailer(trailer)
        attempt = _Attempt(
            payload, trailer, can_id, [(key, list(fresh.candidates(sent))) for key, fresh in self.keying.keys]
        )
        verdict = super().verify(payload, trailer, can_id, arrived)
        attempt.verified = isinstance(verdict, Verified)
        self.attempts.append(attempt)
        return verdict


def explain(
    check: Verification, bus: str, frames: list[tuple[int, bytes, int]], last: int | None
) -> dict[str, Any]:
    """`check` holds the receivers' state just before `frames`, which end with the frame in question."""
    can_id, port = frames[-1][0], check.ports[bus]
    if port.bus.sync and can_id == port.bus.sync.id:
        return _explain_sync(check, bus, frames)
    can_id = _announced_id(frames) if transport.is_transport(can_id) else can_id
    listed = port.bus.listed(can_id)
    messages = [
        m for m in port.bus.secured if listed in (*m.ids, m.companion_id) or (m.within and m.id == listed)
    ]
    if not messages:
        raise InputError(
            f"{id_text(can_id)} is not the id of a secured message on {bus}; check the id and --bus"
        )
    witnesses = [_witness(check, message, last) for message in messages]
    for frame in frames:
        port.receive(*frame, check.time.now)
    heard = [witness for witness in witnesses if witness.attempts or witness.reasons]
    if not heard and messages[0].within:
        raise InputError(f"this frame of {messages[0].within} holds no secured PDU")
    results = [_conclusion(check, witness) for witness in heard or witnesses]
    failed = (result for result in results if result["verdict"] != "verified")
    verdicts = {result["message"]: result["verdict"] for result in results}
    return next(failed, results[0]) | ({"pdus": verdicts} if any(m.within for m in messages) else {})


def _witness(check: Verification, message: Secured, last: int | None) -> _Witness:
    receiver, reasons = check.station.receivers[message], list[str | None]()
    witness = _Witness(
        message, lambda: check.time.now, lambda event: reasons.append(event.reason), lambda error: None
    )
    assert isinstance(receiver, VerifyingReceiver)
    witness.attempts, witness.reasons, witness.recent = [], reasons, receiver.verifier.recent
    witness.rekey(receiver.verifier.keying)
    receiver.verifier = witness
    if last is not None:
        if counters := _counters(check, message):
            period = last >> (counters.counter_bits + counters.flag_bits)
            if (last ^ period) % (1 << counters.flag_bits):
                raise InputError("--last does not end in its period's flag; give a candidate as it is shown")
        for _, freshness in witness.keying.keys:
            freshness.accept(last)
    return witness


def _conclusion(check: Verification, witness: _Witness) -> dict[str, Any]:
    message, reasons = witness.message, witness.reasons
    layout, bus = message.layout, message.bus
    result: dict[str, Any] = {"message": message.name, "bus": bus, "carrier": message.carrier}
    result |= {"algorithm": layout.algorithm, "data_id": layout.data_id}
    if not witness.attempts and not reasons:
        raise InputError(
            f"{message.name} takes several frames ({message.carrier}); "
            "give them all in order, or the --line of the last"
        )
    if not witness.attempts:
        shapes = [f"{size} bytes on {id_text(each)}" for each, size, _ in message.frames()[:2]]
        shapes = shapes or [f"{layout.pdu_bytes} bytes in {message.within}"]
        plain = "it looks unsecured: " if reasons[-1] == "no_trailer" else ""
        return result | {"verdict": reasons[-1], "cause": f"{plain}it must have {', then '.join(shapes)}"}
    attempt = next((a for a in witness.attempts if a.verified), witness.attempts[0])
    reason = reasons[-1] if reasons else "bad_mac"
    sent, tag = witness.codec.read_trailer(attempt.trailer)
    candidates = [value for _, values in attempt.keys for value in values]
    result |= {
        "payload": attempt.payload.hex(),
        "freshness_sent": sent,
        "freshness_bits": layout.freshness_bits,
        "mac": tag.hex()[: (layout.mac_bits + 3) // 4],
        "mac_bits": layout.mac_bits,
        "candidates": [
            {"freshness": value} | _fields(check, message, value) | _input(witness.codec, attempt, value)
            for value in dict.fromkeys(candidates)
        ],
        "verdict": "verified" if attempt.verified else reason,
    }
    return result if attempt.verified else result | _find_cause(check, message, attempt, result["verdict"])


def _announced_id(frames: list[tuple[int, bytes, int]]) -> int:
    """Of the PGN that these frames of a J1939 transfer carry."""
    for can_id, data, _ in reversed(frames):
        control = transport.Control.read(data) if j1939_pgn(can_id) == transport.CONTROL_PGN else None
        if control and control.begins:
            return transport.frame_id(control.pgn & 0x3FFFF, *transport.ends_of(can_id))
    raise InputError("a J1939 transfer takes several frames; give them all, from its BAM or RTS on")


def _explain_sync(check: Verification, bus: str, frames: list[tuple[int, bytes, int]]) -> dict[str, Any]:
    for frame in frames[:-1]:
        check.ports[bus].receive(*frame, check.time.now)
    clock = check.station.static.clocks[bus]
    causes = {
        "bad_length": f"a sync has {clock.sync.length} bytes",
        "bad_mac": _SYNC_FAILS,
        "replay": "its counters are behind an earlier sync's",
    }
    result = {"message": "the sync", "bus": bus, "carrier": "inline", "algorithm": "cmac"}
    reason = clock.follow(frames[-1][1])
    verdict = {"verdict": reason, "cause": causes[reason]} if reason else {"verdict": "verified"}
    return {**result, "data_id": clock.sync.data_id, **verdict}


def _input(codec: Codec, attempt: _Attempt, value: int) -> dict[str, str]:
    return (
        {}
        if codec.layout.algorithm.encrypts
        else {"mac_input": codec.mac_input(attempt.payload, value, attempt.can_id).hex()}
    )


def _counters(check: Verification, message: Secured) -> Counters | None:
    sync = check.ports[message.bus].bus.sync
    return {SESSION: SESSION_COUNTERS, MULTIPLE: sync.counters if sync else None}.get(message.scheme)


def _fields(check: Verification, message: Secured, value: int) -> dict[str, int]:
    if (counters := _counters(check, message)) is None:
        return {}
    period, counter = divmod(value >> counters.flag_bits, 1 << counters.counter_bits)
    if (sync := check.ports[message.bus].bus.sync) and message.scheme == MULTIPLE:
        return {
            "trip": period >> sync.reset_bits,
            "reset": period % (1 << sync.reset_bits),
            "counter": counter,
        }
    return {"period": period, "counter": counter}


def _find_cause(check: Verification, message: Secured, attempt: _Attempt, verdict: str) -> dict[str, Any]:
    if verdict == "no_key":
        if not (check.station.vehicle.needs_upgrade or message.layout.algorithm.needs_nonce):
            return {"cause": "its key depends on the run; give a --log that has a beacon near this frame"}
        return {"cause": "its key comes with its nodes' joins; give a --log that starts before they do"}
    if verdict == "reordered":
        return {"cause": "it is genuine, but behind: a later frame has overtaken it, or it is a replay"}
    if verdict == "late":
        return {"cause": "it is genuine, but more than two sync periods old: a queue or an attacker held it"}
    if verdict == "no_sync":
        failed = check.ports[message.bus].rejected["sync"]
        return {"cause": _SYNC_FAILS if failed else "the receiver has no sync yet; give its sync frame first"}
    tries = 0
    for text, verifies in _hypotheses(check, message, attempt):
        tries += 1
        if verifies:
            return {
                "cause": f"it verifies {text}",
                "chance_of_coincidence": min(1, tries / 2**message.layout.mac_bits),
            }
    return {"cause": f"none of {tries:,} variations verifies: the key differs, or the frame was altered"}


def _hypotheses(check: Verification, message: Secured, attempt: _Attempt) -> Iterator[tuple[str, bool]]:
    """The likeliest first, since each one tried makes a coincidence likelier."""
    codec, layout = Codec(message.layout), message.layout
    sent, tag = codec.read_trailer(attempt.trailer)
    area = attempt.payload[layout.area_offset :][: layout.area_length]
    for steps, (key, candidates) in product((_NEAR_STEPS, _FAR_STEPS), attempt.keys):
        values = list(_values(check, message, sent, candidates, steps))
        for value in values:
            ahead = candidates and value > candidates[0]
            way = "far ahead" if ahead else "behind: a replay, or a sender that has restarted"
            verifies = codec.open(key, attempt.payload, attempt.trailer, value, attempt.can_id) is not None
            yield f"with the freshness counter at {value} ({value:#x}), {way}", verifies
        if layout.algorithm.needs_nonce:
            continue
        if steps == _NEAR_STEPS:
            for value in values:
                for forms in product(_data_ids(message), _freshness_forms(message, value)):
                    (_, prefix), (_, suffix) = forms
                    if how := " and ".join(text for text, _ in forms if text):
                        yield how, _leads_with(key.cmac(prefix + area + suffix), tag, layout.mac_bits)
                mac = int.from_bytes(key.cmac(codec.mac_input(attempt.payload, value, attempt.can_id)))
                low = ((mac % (1 << layout.mac_bits)) << (128 - layout.mac_bits)).to_bytes(16)
                yield (
                    'with the MAC\'s low bits sent (mac_truncation = "low")',
                    _leads_with(low, tag, layout.mac_bits),
                )
        for value, data_id in product(candidates if steps == _FAR_STEPS else (), range(0x10000)):
            whole = key.cmac(
                data_id.to_bytes(2)
                + codec.mac_input(attempt.payload, value, attempt.can_id)[len(layout.data_id_field) :]
            )
            yield (
                f"with another data id: data_id = {data_id} ({data_id:#x})",
                _leads_with(whole, tag, layout.mac_bits),
            )


def _values(
    check: Verification, message: Secured, sent: int, candidates: list[int], steps: int
) -> Iterator[int]:
    """Freshness values that end in the bits sent, outwards from the receiver's own."""
    layout, counters = message.layout, _counters(check, message)
    origin, step = candidates[0] if candidates else sent, 1 << layout.freshness_bits
    moves = [move * step for n in range(1, steps + 1) for move in (n, -n)] if message.scheme != NONE else []
    if counters:  # other periods with the same flag, too
        period = 1 << (counters.counter_bits + 2 * counters.flag_bits)
        start = origin % (period >> counters.flag_bits) - sent
        moves = moves[: steps // 2] + [
            sign * n * period + upper * step - start
            for n in range(steps // 8 + 1)
            for sign in (1, -1)
            for upper in range(4)
        ]
    yield from candidates
    yield from (
        origin + move for move in moves if move and 0 <= origin + move < 1 << layout.freshness_full_bits
    )


def _data_ids(message: Secured) -> list[tuple[str, bytes]]:
    data_id, can_id = message.layout.data_id & 0xFFFF, message.id & ID_MASK
    forms = [
        ("", message.layout.data_id_field),
        (
            'with the data id as AUTOSAR has it (data_id_bytes = 2, data_id_byte_order = "big")',
            data_id.to_bytes(2),
        ),
        (
            'with the data id\'s byte order swapped (data_id_byte_order = "little")',
            data_id.to_bytes(2, "little"),
        ),
        (f"with the CAN id as data id (data_id = {can_id & 0xFFFF:#x})", (can_id & 0xFFFF).to_bytes(2)),
        (
            f'with the CAN id as data id (data_id = {can_id & 0xFFFF:#x}, data_id_byte_order = "little")',
            (can_id & 0xFFFF).to_bytes(2, "little"),
        ),
        (f"with the 32-bit CAN id as data id (data_id = {can_id:#x}, data_id_bytes = 4)", can_id.to_bytes(4)),
        ("with a 32-bit data id (data_id_bytes = 4)", data_id.to_bytes(4)),
        ("with an 8-bit data id (data_id_bytes = 1)", bytes([data_id & 0xFF])),
        ("with no data id in the MAC input (data_id_bytes = 0)", b""),
    ]
    return [forms[0], *(form for form in forms if form[1] != forms[0][1])]


def _freshness_forms(message: Secured, value: int) -> Iterator[tuple[str, bytes]]:
    layout = message.layout
    size = (layout.freshness_full_bits + 7) // 8
    aligned = {"left": value << (-layout.freshness_full_bits % 8), "right": value}
    usual = aligned[layout.dialect.freshness_align].to_bytes(size, layout.dialect.freshness_byte_order)
    yield "", usual
    forms = {usual: ""}
    for order, (side, number) in product(_BYTE_ORDERS, aligned.items()):
        keys = f'freshness_align = "{side}", freshness_byte_order = "{order}"'
        how = f"{side}-aligned" if order == "big" else "in little-endian byte order"
        forms.setdefault(number.to_bytes(size, order), f"with the freshness {how} in the MAC input ({keys})")
    for bits in sorted(range(layout.freshness_bits, 65), key=lambda bits: bits % 8 > 0):
        form = ((value % (1 << bits)) << (-bits % 8)).to_bytes((bits + 7) // 8)
        forms.setdefault(form, f"with a freshness width of {bits} bits (freshness_full_bits = {bits})")
    forms.setdefault(b"", "with no freshness in the MAC input")
    yield from ((text, form) for form, text in forms.items() if form != usual)


def _leads_with(mac: bytes, tag: bytes, bits: int) -> bool:
    spare = 8 * len(tag) - bits
    return compare_digest(((int.from_bytes(mac[: len(tag)]) >> spare) << spare).to_bytes(len(tag)), tag)
