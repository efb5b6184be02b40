"""Keys reach a SHE whatever is lost on the way, and neither a power cut nor a restore locks it out."""

from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from gateway.daemons.operator import note_load
from keymgmt import she
from keymgmt.session.static_keys import values_of, wanted_in_she
from keymgmt.she_loading import Loader, RefusedError
from keymgmt.storage.folder import open_store
from tests.suppliers.mixed import DELIVERY_KEY, plan_mixed
from tests.support import cli


class PowerCutError(Exception):
    pass


class Chip:
    """The power fails at the step `cut_at`, which is before or after a write to the SHE or to the store."""

    def __init__(self, uid=b"\x01" * 15):
        self.device = she.Device(uid, {she.MASTER_ECU_KEY: she.SlotContent(DELIVERY_KEY)})
        self.cut_at, self.steps, self.unheard = None, 0, ()

    def step(self):
        self.steps += 1
        if self.steps == self.cut_at:
            raise PowerCutError

    def exchange(self, update):
        self.step()
        try:
            answer = b"".join(self.device.load_key(update[:16], update[16:48], update[48:]))
        except SecocError as error:
            raise RefusedError(str(error)) from None
        self.step()
        if self.steps in self.unheard:
            raise RefusedError("no answer")
        return answer


@pytest.fixture
def vehicle(tmp_path):
    cli("provision", plan_mixed(tmp_path))
    (tmp_path / "phrase").write_text("correct horse")
    return load_vehicle(tmp_path)


def keys(vehicle, command, *arguments, status=0):
    if command in ("backup", "restore"):
        arguments += "--passphrase-file", vehicle.path.with_name("phrase")
    return cli("keys", command, vehicle.path, *arguments, status=status)


def wanted(vehicle):
    with open_store(vehicle, "@service", "read") as service:
        return {slot: values_of(service, name)[0] for name, slot in vehicle.shes["Brake"].slots.items()}


def load(vehicle, chip, delivery_key=DELIVERY_KEY, same_ecu=False):
    def record(state):
        chip.step()
        note_load(vehicle, "Brake", state)

    with open_store(vehicle, "@service", "read") as service:
        loader = Loader(service, "Brake", chip.exchange, record)
        loader.take_over(delivery_key, uid=None, same_ecu=same_ecu)
        loader.load(wanted(vehicle), wanted_in_she(vehicle, service.ledger, "Brake"))
    assert {slot: chip.device.slots[slot].key for slot in wanted(vehicle)} == wanted(vehicle)


def test_the_master_key_is_replaced_and_the_others_are_for_macs_alone(vehicle):
    load(vehicle, chip := Chip())
    master = chip.device.slots.pop(she.MASTER_ECU_KEY)
    assert master.key != DELIVERY_KEY
    assert not master.flags
    assert {content.flags for content in chip.device.slots.values()} == {she.Flags.KEY_USAGE}


def test_each_vehicle_has_keys_of_its_own(vehicle, tmp_path):
    (tmp_path / "other").mkdir()
    cli("provision", plan_mixed(tmp_path / "other"))
    other = load_vehicle(tmp_path / "other")
    assert len({*wanted(vehicle).values(), *wanted(other).values()}) == 2 * len(wanted(vehicle))


def test_a_power_cut_at_any_step_leaves_a_way_in(vehicle):
    for cut_at in count(1):
        chip = Chip(cut_at.to_bytes(15))
        chip.cut_at = cut_at
        with suppress(PowerCutError):
            load(vehicle, chip)
            break
        load(vehicle, chip)
        load(vehicle, chip, None)
        keys(vehicle, "replace", "Brake", status=None)
    assert cut_at > 8


@pytest.mark.parametrize("unheard", [(2,), (5,), (5, 7), (2, 7)])
def test_a_lost_answer_is_made_up_for(vehicle, unheard):
    chip = Chip()
    chip.unheard = unheard
    load(vehicle, chip)


@pytest.mark.parametrize("backup_at", range(4))
def test_no_backup_is_too_old(vehicle, backup_at):
    first, second, backup = Chip(), Chip(b"\x02" * 15), vehicle.path.with_name("backup")
    history = [
        lambda: load(vehicle, first),
        lambda: [load(vehicle, first, None) for _ in range(20)],
        partial(keys, vehicle, "replace", "Brake", status=None),
        lambda: load(vehicle, second),
    ]
    for at, event in enumerate(history):
        if at == backup_at:
            keys(vehicle, "backup", "-o", backup)
        event()
    for each in (vehicle.path.parent / "keys" / "@service").iterdir():
        each.unlink()
    assert "can still forge: pt/Request" in keys(vehicle, "restore", backup).output
    load(vehicle, second, None)


def test_a_wrong_key_of_delivery_changes_nothing(vehicle):
    with pytest.raises(SecocError, match="check --auth-key"):
        load(vehicle, chip := Chip(), bytes(16))
    assert chip.device == Chip().device


def test_a_wrong_confirmation_is_no_success(vehicle):
    chip = Chip()
    chip.exchange = lambda update: bytes(48)
    with pytest.raises(SecocError, match="wrong M4 or M5"):
        load(vehicle, chip)


def test_a_replaced_ecu_gets_keys_only_if_that_is_asked_for(vehicle):
    load(vehicle, chip := Chip())
    keys(vehicle, "replace", "Brake", status=None)
    with pytest.raises(SecocError, match="--same-ecu"):
        load(vehicle, chip)
    load(vehicle, chip, None, same_ecu=True)


def test_a_revoked_ecu_gets_none(vehicle):
    load(vehicle, chip := Chip())
    keys(vehicle, "revoke", "Brake", status=1)
    with pytest.raises(SecocError, match="is revoked"):
        load(vehicle, chip)


def test_the_service_knows_each_ecu_that_it_has_keyed(vehicle):
    load(vehicle, Chip())
    with open_store(vehicle, "@service", "read") as service:
        assert sorted(service.contents.keyed_nodes) == ["Brake", "Cruise", "Dash"]


def test_a_key_of_the_service_cannot_be_imported(vehicle):
    file = vehicle.path.with_name("delivery.hex")
    assert "the key service makes the key" in keys(vehicle, "import", "pt_sync", file, status=2).stderr
