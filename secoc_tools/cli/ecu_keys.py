"""keys load, keys revoke, keys replace, keys admit, keys rotate --static"""

from pathlib import Path

import click

from dbc.errors import InputError, SecocError, some
from dbc.model import Vehicle
from gateway.daemons import operator
from gateway.daemons.control import BrokenFile
from keymgmt.she import UID_BYTES
from keymgmt.storage.secret_files import read_key
from secoc_tools.cli.common import (
    FILE,
    SECONDS,
    finish,
    hex_bytes,
    json_option,
    note,
    print_json,
    running_vehicle_argument,
    say,
    vehicle_argument,
)
from secoc_tools.report.status import forgeable_text

_LOAD_S = 0.1  # for one key, in a SHE with slow flash


@click.command()
@vehicle_argument
@click.argument("node")
@click.option("--auth-key", type=FILE, help="For the first load: the master key of its delivery, in hex.")
@click.option("--uid", type=hex_bytes(UID_BYTES), metavar="HEX", help="For a SHE that takes no wildcard.")
@click.option("--same-ecu", is_flag=True, help="After `keys replace`: take the earlier ECU back.")
@json_option
def load(
    vehicle: Vehicle, node: str, auth_key: Path | None, uid: bytes | None, same_ecu: bool, as_json: bool
) -> None:
    """Put its keys into the SHE of an ECU with a stock stack, over UDS. It is safe to run again.

    \b
    Example:
      secoc keys load vehicle/vehicle.toml Brake --auth-key brake-delivery.hex
    """
    from secoc_tools.suppliers import loading

    name = loading.loadable_node(vehicle, node)
    state = loading.load(vehicle, name, read_key(auth_key) if auth_key else None, uid=uid, same_ecu=same_ecu)
    slots = dict(vehicle.shes[name].slots)
    if as_json:
        return print_json({"node": name, "uid": state.uid.hex(), "slots": slots})
    say(f"{name}, with the UID {state.uid.hex()}, has confirmed these keys:")
    for key, slot in slots.items():
        say(f"  slot {slot:2}  {key}")


def rotate_static(vehicle: Vehicle | BrokenFile, *, force: bool, as_json: bool) -> None:
    from secoc_tools.suppliers import loading

    if isinstance(vehicle, BrokenFile):
        raise vehicle.error
    if not vehicle.pool_keys:
        raise InputError(f"the key service of {vehicle.path} makes no static keys; see `secoc keys import`")
    if (absent := loading.absent_ecus(vehicle)) and not force:
        lines = [f"{node}: {why}" for node, why in absent.items()]
        raise SecocError("\n".join((*lines, "nothing has changed; switch those on, or use --force")))
    paused = list(
        dict.fromkeys(m.label for name in sorted(vehicle.pool_keys) for m in vehicle.under_key(name))
    )
    sync_s = max((bus.sync.period_ms / 1000 for bus in vehicle.buses.values() if bus.sync), default=0)
    load_s = sum(_LOAD_S * len(she.slots) for node, she in vehicle.shes.items() if vehicle.fitted(node))
    note(f"{len(paused)} messages now pause for about {1 + load_s + sync_s:.0f} s: {some(paused, 20)}")
    rotation = loading.rotate(vehicle)
    if as_json:
        print_json(
            {
                **rotation.status,
                "paused": paused,
                "paused_s": rotation.paused_s,
                "failures": rotation.failures,
            }
        )
    else:
        say(f"The new keys took {rotation.paused_s:.1f} s, and messages go on with the next sync.")
        for node, why in rotation.failures.items():
            advice = "; then run `secoc keys load`" if node in vehicle.shes else ""
            say(f"{node} still has the earlier keys, so its messages stay paused: {why}{advice}.")
        if forgeable := rotation.status["forgeable"]:
            say(f"Until then these can still be forged: {', '.join(forgeable)}.")
    finish(not rotation.failures)


@click.command()
@running_vehicle_argument
@click.argument("node")
@json_option
def revoke(vehicle: Vehicle | BrokenFile, node: str, as_json: bool) -> None:
    """Shut a node out, and replace every session key that it held.

    It is stored before this returns, also while the service is not running. It exits 1 if the node knows
    static keys of the service, which `keys rotate --static` must then replace.

    \b
    Example:
      secoc keys revoke vehicle/vehicle.toml Telematics
    """
    state, outcome = operator.revoke(vehicle, node)
    if as_json:
        print_json({"revoked": node, **state, "forgeable": outcome.forgeable})
    else:
        say(f"Revoked {node}. `secoc keys status` lists the nodes that have yet to get new keys.")
    _warn(outcome, as_json=as_json)
    finish(not outcome.forgeable)


@click.command()
@running_vehicle_argument
@click.argument("node")
@click.option("-o", "--output", type=FILE, metavar="DIR", help="Where its store goes.  [default: its folder]")
def replace(vehicle: Vehicle | BrokenFile, node: str, output: Path | None) -> None:
    """Give a replacement ECU a new device key, and revoke the old one.

    \b
    Example:
      secoc keys replace vehicle/vehicle.toml Brake
    """
    outcome = operator.replace(vehicle, node, output)
    if not outcome.store:
        say("The old ECU is revoked. Fit the new one, and run `secoc keys load` with its --auth-key.")
    else:
        say(f"The new store is in {output or outcome.store}; put it on the ECU.")
        say("A C node takes it as an image, which `secoc keys export` writes.")
        say("The old ECU is revoked, but those that `secoc keys status` lists as pending may still trust it.")
    _warn(outcome)


@click.command()
@running_vehicle_argument
@click.argument("node")
@click.option("--seconds", type=SECONDS, default=300, help="How long enrolment stays open.")
def admit(vehicle: Vehicle | BrokenFile, node: str, seconds: float) -> None:
    """Open enrolment for one node, for a limited time.

    \b
    Example:
      secoc keys admit vehicle/vehicle.toml Brake --seconds 120
    """
    outcome = operator.admit(vehicle, node, seconds)
    say(f"{node} can enrol in the next {seconds:g} s: run `secoc enrol` on it.")
    _warn(outcome)


def _warn(outcome: operator.Aftermath, *, as_json: bool = False) -> None:
    if outcome.forgeable:
        say(forgeable_text(outcome.forgeable), err=as_json)
    for warning in outcome.warnings:
        note(f"warning: {warning}")
