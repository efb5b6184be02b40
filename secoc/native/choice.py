"""Which plane carries what, and why. The choice is made once, as a node starts."""

import os
from dataclasses import dataclass, field
from importlib import import_module

from dbc.algorithms import Algorithm
from dbc.errors import InputError, SecocError
from dbc.message import Message, Secured
from dbc.model import Role, Vehicle
from keymgmt.storage.folder import hsm_settings

SWITCH = "SECOC_DATA_PLANE"
SETTINGS = ("auto", "native", "python")
CARRIERS = ("inline", "append", "companion")  # in the order of their numbers in C
_INTERFACES = ("socketcan", "softcan")
_BACKEND = "cryptography"  # whoever names another wants that one to do the AES
_FRAME_BYTES = 64


@dataclass(frozen=True)
class Choice:
    """A cause says why Python does the work, and is empty where the pump does."""

    cause: str
    causes: dict[Message, str] = field(default_factory=dict)

    @property
    def carried(self) -> list[Message]:
        return [message for message, cause in self.causes.items() if not cause]

    def plane_of(self, message: Message | None = None) -> tuple[str, str]:
        """Its name, and the cause."""
        cause = self.causes.get(message, self.cause) if message else self.cause
        return "python" if cause else "native", cause


def choose(vehicle: Vehicle, role: Role, setting: str | None = None) -> Choice:
    """For a gateway or a proxy. Raises SecocError if the setting is "native" and cannot be met."""
    other_interfaces = (
        f"{bus.name} is on python-can's {bus.interface}"
        for bus in role.buses
        if bus.interface not in _INTERFACES
    )
    settings = hsm_settings(vehicle, role.name)
    backend = settings.session_backend or settings.backend
    if backend.lower() == "tpm":  # it keeps session keys in memory
        backend = _BACKEND
    return _choose(role, setting, next(other_interfaces, ""), backend)


def choose_for_log(role: Role, setting: str | None = None) -> Choice:
    """The session keys of a recording are always in memory."""
    return _choose(role, setting, "", _BACKEND)


def missing() -> str:
    """Why there is no pump in this installation, or an empty string."""
    try:
        import_module("secoc.native._pump")
    except ModuleNotFoundError:
        return "the extension was not built; install gcc, python3-dev and libssl-dev, and then secoc again"
    except ImportError as error:
        return f"the extension does not load: {error}"
    return ""


def _choose(role: Role, setting: str | None, obstacle: str, backend: str) -> Choice:
    setting = setting or os.environ.get(SWITCH, "").strip().lower() or "auto"
    if setting not in SETTINGS:
        raise InputError(f"{SWITCH} is {setting!r}; it must be auto, native or python")
    if setting == "python":
        return Choice(f"--data-plane or {SWITCH} asks for it")
    if cause := missing() or obstacle:
        if setting == "native":
            raise SecocError(f"the native data plane cannot run: {cause}")
        return Choice(cause)
    causes = {message: _cause(message, backend) for message in (*role.sends, *role.receives)}
    checked = [message for message in role.receives if message.e2e and not causes[message]]
    return Choice("", causes | dict.fromkeys(checked, "its E2E protection is checked"))


def _cause(message: Secured, backend: str) -> str:
    if not message.has_session_key:
        return "it has a static key, whose counter is on disk or in a plug-in"
    if message.layout.algorithm is not Algorithm.CMAC:
        return f"its algorithm is {message.layout.algorithm}"
    if message.carrier not in CARRIERS:
        return f"its carrier is {message.carrier}"
    if message.within or message.definition.varies or message.container:
        return "it is a container, or lies in one"
    if message.length > _FRAME_BYTES:
        return "its DBC makes it longer than a frame"
    if backend != _BACKEND:
        return f"its keys are in the {backend} back end"
    return ""
