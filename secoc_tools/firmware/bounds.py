"""The most AES that each call of a node can take, with the least budget. Tests hold every call to it.

All figures are in blocks, and loading a key counts as two.
"""

import math
from typing import NamedTuple

from dbc.message import COMPANION_TRIES, MULTIPLE, SINGLE, Secured
from secoc_tools.firmware.static_tables import sync_layout
from secoc_tools.firmware.tables import Tables, mac_blocks

BUDGET = 18
FLASH_READS = 20  # rows in a poll, which also begins one write or erase at most

_UNWRAP, _OPEN, _DERIVE = 14, 17, 9
_DERIVATIONS = 4  # between two polls, for PDUs that fail under the keys at hand
_NAMING_MACS = 12  # for each sender
_TIME_FRAME = _UNWRAP + _OPEN + 12  # the keys may not be open yet, and a sync is tried in three runs
_REQUEST = 16  # two nonces on a chip with no TRNG
_KEEPER_FRAME = _OPEN + 32  # a forged sync makes it begin a run
_KEEPER_POLL = _UNWRAP + 2 * _OPEN + 64 + 4 * 2 * 2 * 13  # four peers in two runs, with two answers each
_KEY_MESSAGE = 24
_STATIC_KEY = 2 * _UNWRAP + 6


class Bounds(NamedTuple):
    send: int
    receive: int
    poll: int
    usual_frame: int  # the longest genuine PDU, while nothing changes


def bounds(tables: Tables) -> Bounds:
    role, static = tables.role, tables.static
    keeps = sum(map(tables.keeps_time, role.domains))
    credit = BUDGET if role.has_session_keys else 0
    sealing = max((mac_blocks(message.layout) for message in role.sends), default=0)
    judging = max((_judging(tables, message) for message in role.receives), default=0)
    syncs = [mac_blocks(sync_layout(sync)) for sync in static.synced.values()]
    control = max([0, *syncs, _TIME_FRAME + _KEEPER_FRAME * bool(keeps) if role.domains else 0])
    # Frames in observe mode never wait on, so a call may have to work off all of them.
    flush = tables.waiting_frames * max(sealing, judging) if role.observed else 0
    long_pdus = sum(
        mac_blocks(channel.message.layout) if channel.sends else _judging(tables, channel.message)
        for channel in tables.channels
        if channel.message
    )
    fixed = _REQUEST * len(role.domains) + _KEEPER_POLL * keeps + _KEY_MESSAGE * tables.joining + sum(syncs)
    waits = judging if tables.waiting_frames else 0
    return Bounds(
        send=(credit + sealing + flush) if role.sends else 0,
        receive=max(credit + judging + flush, control),
        poll=max(BUDGET, fixed, _STATIC_KEY * bool(static.keys)) + waits + long_pdus,
        usual_frame=max((mac_blocks(message.layout) for message in tables.messages), default=0),
    )


def _judging(tables: Tables, message: Secured) -> int:
    """A PDU that fails under every key, and is then examined."""
    mac, senders = mac_blocks(message.layout), len(tables.heard_senders(message))
    tries = COMPANION_TRIES if message.carrier == "companion" else 1
    if message.has_session_key:
        derived = _UNWRAP + _DERIVATIONS * (_OPEN + _DERIVE + 2 * mac)
        return mac * (tries * (1 + 4 * senders) + _NAMING_MACS * senders) + derived
    if message.scheme == SINGLE:
        return mac * (2 * tries + 21)
    if message.scheme == MULTIPLE:
        periods = math.ceil(5 / (1 << tables.static.synced[message.bus].flag_bits))
        return mac * (periods * (tries + 4) + 1)
    return mac * tries
