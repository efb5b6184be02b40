"""The types and constants of "secoc.h", for ctypes."""

import re
from ctypes import CFUNCTYPE, Structure, c_bool, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p
from ctypes import POINTER as Pointer
from enum import IntEnum, IntFlag

from secoc_tools.firmware.folder import LIBRARY

_HEADER = re.sub(r"/\*.*?\*/", "", (LIBRARY / "include" / "secoc.h").read_text(), flags=re.DOTALL)


def _enum(name, prefix):
    members = re.search(rf"typedef enum \{{([^}}]*)\}} {name};", _HEADER)[1]
    return IntEnum(name, re.findall(rf"{prefix}(\w+)", members), start=0)


Result = _enum("secoc_result", "SECOC_")
CEvent = _enum("secoc_event", "SECOC_EVENT_")
State = _enum("secoc_state", "SECOC_STATE_")
Controller = _enum("secoc_controller", "SECOC_CONTROLLER_")
Handle = _enum("secoc_key_handle", "SECOC_KEY_")
Status = IntFlag("Status", {n: int(v, 16) for n, v in re.findall(r"SECOC_STATUS_(\w+) (0x\w\w)", _HEADER)})
FOREVER = 0xFFFF_FFFF


class CFrame(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("id", c_uint32),
        ("length", c_uint16),
        ("flags", c_uint8),
        ("bus", c_uint8),
    )


class CPort(Structure):
    _fields_ = (
        ("context", c_void_p),
        ("use_key", CFUNCTYPE(c_bool, c_void_p, c_int, c_void_p, c_bool)),
        ("cipher", CFUNCTYPE(c_bool, c_void_p, c_void_p)),
        ("random", CFUNCTYPE(c_bool, c_void_p, c_void_p)),
        ("starts", c_uint32),
        ("now_ms", CFUNCTYPE(c_uint32, c_void_p)),
        ("transmit", CFUNCTYPE(c_bool, c_void_p, Pointer(CFrame))),
        ("banks", c_void_p * 2),
        ("bank_bytes", c_uint32),
        ("erase", CFUNCTYPE(c_bool, c_void_p, c_uint32)),
        ("write", CFUNCTYPE(c_bool, c_void_p, c_uint32, c_uint32, c_void_p)),
        ("deliver", CFUNCTYPE(None, c_void_p, c_uint32, Pointer(CFrame))),
        ("deliver_unverified", CFUNCTYPE(None, c_void_p, c_uint32, Pointer(CFrame))),
        ("report", CFUNCTYPE(None, c_void_p, c_int, c_uint32)),
        ("pending", CFUNCTYPE(c_bool, c_void_p, c_uint32, c_uint32)),
        ("state_changed", CFUNCTYPE(None, c_void_p, c_uint32, c_int)),
        ("read", CFUNCTYPE(c_bool, c_void_p, c_uint32, c_uint32, c_void_p)),
        ("busy", CFUNCTYPE(c_bool, c_void_p)),
        ("counter_bytes", c_uint32),
        ("mac", CFUNCTYPE(c_bool, c_void_p, c_uint32, c_void_p, c_size_t, c_void_p)),
        ("aes_budget", c_uint32),
    )
