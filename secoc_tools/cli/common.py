"""Arguments and output that several commands share."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from dbc.config.load import load_stored_vehicle, load_vehicle
from dbc.errors import InputError, printable, spelled, suggest
from dbc.frames import parse_frame
from dbc.model import Bus, Vehicle
from secoc.native.choice import SETTINGS, SWITCH

FILE = click.Path(path_type=Path, readable=False)


class Number(click.FloatRange):
    """click lets NaN through any range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value} is not a number", param, ctx) if math.isnan(number) else number


SECONDS = Number(0, 86_400, min_open=True)


def _load_or_note(path: Path) -> object:
    from gateway.daemons.control import load_or_note

    return load_or_note(path)


vehicle_argument = click.argument("vehicle", type=FILE, callback=lambda _, __, path: load_vehicle(path))
stored_vehicle_argument = click.argument(
    "vehicle", type=FILE, callback=lambda _, __, path: load_stored_vehicle(path)
)
# For the commands that only ask a daemon, which runs on whatever becomes of its file.
running_vehicle_argument = click.argument(
    "vehicle", type=FILE, callback=lambda _, __, path: _load_or_note(path)
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
node_option = click.option("--node", required=True, help="The node to run as.")
data_plane_option = click.option(
    "--data-plane",
    type=click.Choice(SETTINGS, case_sensitive=False),
    help=f"Whether C or Python handles frames.  [default: ${SWITCH}, or auto]",
)


def print_json(result: Any, *, err: bool = False) -> None:
    click.echo(json.dumps(result, indent=2), err=err)


def say(text: object, *, err: bool = False) -> None:
    """All that a command prints goes through here or through `terminal`, since it may quote a user's file."""
    click.echo(printable(str(text)), err=err)


def note(text: object) -> None:
    say(text, err=True)


def finish(ok: bool) -> None:
    click.get_current_context().exit(0 if ok else 1)


def bus_named(vehicle: Vehicle, name: str) -> Bus:
    buses = {bus.channel: bus for bus in vehicle.buses.values()} | dict(vehicle.buses)
    if known := spelled(name, buses):
        return buses[known]
    raise InputError(f"{vehicle.path} has no bus {name!r}{suggest(name, buses)}")


def frame_argument(text: str, any_length: Callable[[int], bool] | None = None) -> tuple[int, bytes, int]:
    try:
        return parse_frame(text.strip(), any_length)
    except ValueError as error:
        raise InputError(f"{text[:200]!r}: {error}") from None


def number_or_label(text: str) -> float | str:
    for convert in (partial(int, base=0), float):
        with suppress(ValueError):
            return convert(text)
    return text


def hex_bytes(size: int) -> Callable[[str], bytes]:
    def convert(text: str) -> bytes:
        value = bytes.fromhex(text.lower().removeprefix("0x").replace(":", ""))
        if len(value) != size:
            raise ValueError(f"it takes {2 * size} hex digits")
        return value

    return convert
