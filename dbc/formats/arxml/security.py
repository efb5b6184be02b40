"""A secured PDU's settings, under vehicle.toml's keys. Any that we do not have makes it unreadable."""

import re
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from dbc.formats.arxml.model import Model, Unreadable
from dbc.limits import MAX_PDU_BYTES

NUMBERS = {  # AUTOSAR 4.2 has them all in the PDU's own properties
    "DATA-ID": ("data_id", 0xFFFF_FFFF),
    "AUTH-INFO-TX-LENGTH": ("mac_bits", 128),
    "FRESHNESS-VALUE-LENGTH": ("freshness_full_bits", 512),
    "FRESHNESS-VALUE-TX-LENGTH": ("freshness_bits", 512),
    "MESSAGE-LINK-LENGTH": ("link_bits", 512),
    "MESSAGE-LINK-POSITION": ("link_position_bits", 512),
    "SECURED-AREA-LENGTH": ("area_length_bytes", MAX_PDU_BYTES),
    "SECURED-AREA-OFFSET": ("area_offset_bytes", MAX_PDU_BYTES),
}
HEADERS = {"NO-HEADER": 0, **{f"SECURED-PDU-HEADER-{8 * size:02}-BIT": size for size in (1, 2, 4)}}

# These do not change a PDU, or only together with a setting that is reported.
_HARMLESS = re.compile(
    r"SHORT-NAME|CATEGORY|.*-REF|(SECONDARY-)?FRESHNESS-VALUE-ID|KEY-ID|.*-ATTEMPTS|.*-RETRIES"
    r"|AUTH-DATA-FRESHNESS-START-POSITION|FRESHNESS-TIMESTAMP-TIME-PERIOD-FACTOR|PRIMITIVE-FAMILY"
)
_OURS = re.compile(
    r"0|false|(?!.*(sm4|des|aria|camellia|192|256)).*cmac.*|(crypto_algo(fam|mode)_)?(aes([-_]?128)?|not_set)",
    re.IGNORECASE,
)


def security_of(model: Model, pdu: Element, triggerings: list[Element]) -> dict[str, Any]:
    """`triggerings` are the PDU's, which lead to its algorithm."""
    own = model.all(pdu, "SECURE-COMMUNICATION-PROPS")
    shared = map(model.follow, model.all(pdu, "AUTHENTICATION-PROPS-REF|FRESHNESS-PROPS-REF"))
    mappings = [each for at in triggerings for each in model.targets(at, "SEC-OC-CRYPTO-MAPPING-REF")]
    primitives = (each for mapping in mappings for each in model.targets(mapping, "AUTHENTICATION-REF"))
    keys: dict[str, Any] = {"secured": True}
    for props in (*primitives, *own, *shared):
        for tag, value in _settings(model, props):
            if tag in NUMBERS:
                keys[NUMBERS[tag][0]] = model.required(props, tag, NUMBERS[tag][1])
            elif not (_HARMLESS.fullmatch(tag) or _OURS.fullmatch(value)):
                raise Unreadable(props, f"it sets {tag} to {value[:40]!r}, which secoc does not have")
    if "data_id" not in keys:
        raise Unreadable(pdu, "it has no DATA-ID")
    if not keys.get("mac_bits"):
        raise Unreadable(pdu, "it has no AUTH-INFO-TX-LENGTH")
    if keys.get("freshness_bits") and not keys.get("freshness_full_bits"):
        raise Unreadable(pdu, "it sends freshness bits, but has no FRESHNESS-VALUE-LENGTH")
    keys.setdefault("freshness_full_bits", 0)
    keys.setdefault("freshness_bits", keys["freshness_full_bits"])
    if (header := model.word(pdu, "USE-SECURED-PDU-HEADER") or "NO-HEADER") not in HEADERS:
        raise Unreadable(pdu, f"it sets USE-SECURED-PDU-HEADER to {header[:40]!r}, which secoc does not have")
    if HEADERS[header]:
        keys["header_bytes"] = HEADERS[header]
    if keys.get("area_length_bytes") == 0:  # some tools write that for the whole payload
        del keys["area_length_bytes"]
    return keys


def key_of(model: Model, triggerings: list[Element]) -> str:
    """A name for its key, if the files tell keys apart."""
    for triggering in triggerings:
        mapping = model.target(triggering, "SEC-OC-CRYPTO-MAPPING-REF")
        if (key := model.target(mapping, "CRYPTO-SERVICE-KEY-REF")) is not None:
            return model.name(key)
    ports = (port for at in triggerings for port in model.targets(at, "I-PDU-PORT-REFS/*"))
    sending = (port for port in ports if model.word(port, "COMMUNICATION-DIRECTION") == "OUT")
    return next((f"key_{n}" for port in sending if (n := model.text(port, "KEY-ID")).isdecimal()), "")[:100]


def _settings(model: Model, props: Element) -> Iterator[tuple[str, str]]:
    settings = ((setting.tag, (setting.text or "").strip()) for setting in model.all(props, "*"))
    return ((tag, value) for tag, value in settings if value)
