"""she update, she confirm"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce, wraps
from pathlib import Path
from typing import Any

import click

from dbc.config.load import load_vehicle
from dbc.errors import InputError
from keymgmt import she as protocol
from keymgmt.storage import image
from keymgmt.storage.export import store_to_export
from keymgmt.storage.secret_files import read_key
from secoc_tools.cli.common import FILE, hex_bytes, json_option, print_json, say
from secoc_tools.recording.playback import LogKeys

_FLAG_HELP = {
    "write_protection": "The slot can never be written again.",
    "boot_protection": "The key is locked if secure boot fails.",
    "debugger_protection": "The key is locked while a debugger is attached.",
    "key_usage": "A MAC key, not an encryption key.",
    "wildcard": "Later updates must name the device's UID.",
    "verify_only": "SHE+: the key only verifies MACs.",
}


@dataclass(frozen=True)
class _Slot:
    uid: bytes
    number: int
    authoriser: int
    counter: int
    key: bytes = field(repr=False)


def _update_options(command: Any) -> Any:
    """The options that both commands take, which reach them as one `_Slot`."""

    @wraps(command)
    def gathered(
        uid: bytes,
        slot: int,
        auth_slot: int,
        counter: int,
        new_key: Any,
        stored_key: Any,
        device_key: Any,
        **others: Any,
    ) -> None:
        if device_key and (others.get("key_usage") or others.get("verify_only")):
            raise click.UsageError(
                "a C node uses its device key as an encryption key; leave out --key-usage and --verify-only"
            )
        command(_Slot(uid, slot, auth_slot, counter, _new_key(new_key, stored_key, device_key)), **others)

    options = [
        click.option(
            "--uid",
            required=True,
            type=hex_bytes(protocol.UID_BYTES),
            metavar="HEX",
            help="All zeros for any device.",
        ),
        click.option("--slot", required=True, type=click.IntRange(1, 14), metavar="N"),
        click.option("--auth-slot", required=True, type=click.IntRange(0, 13), metavar="N"),
        click.option("--counter", required=True, type=click.IntRange(0, protocol.MAX_COUNTER), metavar="N"),
        click.option("--new-key", type=FILE, metavar="FILE", help="The key in hex."),
        click.option(
            "--stored-key", type=(FILE, str), metavar="VEHICLE NAME", help="Or a static key from the stores."
        ),
        click.option(
            "--device-key",
            type=(FILE, str, click.Choice(["mac", "wrap"], case_sensitive=False)),
            metavar="VEHICLE NODE mac|wrap",
            help="Or one half of a node's device key.",
        ),
        json_option,
    ]
    return reduce(lambda decorated, option: option(decorated), reversed(options), gathered)


def _flag_options(command: Any) -> Any:
    for name, text in reversed(_FLAG_HELP.items()):
        command = click.option(f"--{name.replace('_', '-')}", is_flag=True, help=text)(command)
    return command


def _new_key(
    file: Path | None, stored: tuple[Path, str] | None, device: tuple[Path, str, str] | None
) -> bytes:
    if file and not (stored or device):
        return read_key(file)
    if stored and not (file or device):
        with ExitStack() as cleanup:
            return LogKeys(load_vehicle(stored[0]), {}, cleanup).static(stored[1]).export()
    if device and not (file or stored):
        path, node, half = device
        vehicle = load_vehicle(path)
        with store_to_export(vehicle, vehicle.role(node).name) as store:
            mac, wrap = image.device_key(store)
        return mac if half == "mac" else wrap
    raise click.UsageError("give either --new-key or --stored-key or --device-key")


@click.group()
def she() -> None:
    """Key a microcontroller's SHE or SHE-compatible HSM.

    \b
    Example:
      secoc she update --help
    """


@she.command()
@_update_options
@click.option(
    "--auth-key", required=True, type=FILE, metavar="FILE", help="The authorising slot's key in hex."
)
@_flag_options
@click.option("--yes", is_flag=True, help="Set write protection without asking.")
def update(slot: _Slot, as_json: bool, auth_key: Path, yes: bool, **chosen: bool) -> None:
    """Make M1 to M3 for the device, and the M4 and M5 that it should answer.

    \b
    Example:
      secoc she update --uid 000000000000000000000000000001 --slot 4 --auth-slot 1 \\
        --counter 1 --auth-key master.hex --new-key key.hex --key-usage
    """
    flags = protocol.Flags(sum(protocol.Flags[name.upper()] for name, on in chosen.items() if on))
    if slot.number == protocol.RAM_KEY and (slot.counter or flags):
        raise InputError("the RAM key (slot 14) takes counter 0 and no flags")
    content = protocol.SlotContent(slot.key, slot.counter, flags)
    messages = protocol.update(slot.uid, slot.number, slot.authoriser, read_key(auth_key), content)
    if chosen["write_protection"] and not yes:
        click.confirm(f"Slot {slot.number} can then never be written again. Go on?", abort=True, err=True)
    result = {name: value.hex() for name, value in messages._asdict().items()}
    lines = (f"{name.upper()} {text}" for name, text in result.items())
    if as_json:
        print_json(result)
    else:
        say("\n".join(lines))


@she.command()
@_update_options
@click.option("--m4", required=True, type=hex_bytes(32), metavar="HEX")
@click.option("--m5", required=True, type=hex_bytes(16), metavar="HEX")
def confirm(slot: _Slot, as_json: bool, m4: bytes, m5: bytes) -> None:
    """Check a device's M4 and M5. Exits 1 if it did not store the key.

    \b
    Example:
      secoc she confirm --uid 000000000000000000000000000001 --slot 4 --auth-slot 1 \\
        --counter 1 --new-key key.hex --m4 "$M4" --m5 "$M5"
    """
    m1 = slot.uid + bytes([(slot.number << 4) | slot.authoriser])
    device = protocol.confirm(m1, protocol.SlotContent(slot.key, slot.counter), m4, m5).hex()
    if as_json:
        print_json({"uid": device})
    else:
        say(f"The device {device} has stored the key.")
