"""Backups, and replacing ECUs, as docs/workshop.md has it."""

import json
import shutil
from contextlib import ExitStack, closing

import can
import pytest

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from gateway.daemons.control import ControlServer, socket_path
from gateway.daemons.hosted_service import HostedService
from keymgmt import records
from keymgmt.storage.folder import open_store
from keymgmt.storage.recovery import recover
from tests.support import (
    QUIET,
    arrives,
    cli,
    cli_json,
    frame,
    message,
    quiet,
    until,
    write_truck,
    write_vehicle,
)

DBC = "BU_: A B C\n" + message() + message("Lock", 0x110, sender="C", receivers="B")
TOML = 'timekeepers = ["B"]\nmessages.Door = {}\nmessages.Lock = {}\n'
DOOR = frame(0x100, b"open")


class Workshop:
    def __init__(self, folder, cleanup):
        toml = TOML if format == 2 else TOML.partition("\n")[2]
        self.path = write_vehicle(folder, toml, DBC, top='key_service.node = "S"')
        self.folder, self.keys, self._cleanup = folder, folder / "keys", cleanup
        (folder / "phrase").write_text("correct horse\r\n")
        cli("provision", self.path, "--id", "VIN1")

    def backup(self, name="backup", status=0):
        return self._with_phrase("backup", self.path, "-o", self.folder / name, status=status)

    def restore(self, *options, name="backup", status=0):
        return self._with_phrase("restore", self.path, self.folder / name, *options, status=status)

    def lose_the_service(self):
        shutil.rmtree(self.keys / "@service")

    def service(self):
        with ExitStack() as stack:
            vehicle = load_vehicle(self.path)
            service = stack.enter_context(closing(HostedService(vehicle, quiet)))
            stack.enter_context(closing(ControlServer(socket_path(vehicle, "@service"), [], service.command)))
            return self._cleanup.enter_context(stack.pop_all())

    def take_away(self, node, name):
        """Its store is then on an ECU, and no longer at hand. Returns that ECU's files."""
        (self.folder / name).mkdir(exist_ok=True)
        shutil.move(self.keys / node, self.folder / name / "keys" / node)
        shutil.copy(self.folder / "pt.dbc", self.folder / name)
        return shutil.copy(self.path, self.folder / name)

    def start(self, node, files=None):
        return self._cleanup.enter_context(
            can.Bus("pt", "secoc", vehicle=files or self.path, node=node, wait=False)
        )

    def nodes(self):
        return cli_json("keys", "status", self.path)["nodes"]

    def contents(self):
        return json.loads((self.keys / "@service" / "store.json").read_text())["content"]

    def _with_phrase(self, *arguments, status):
        return cli("keys", *arguments, "--passphrase-file", self.folder / "phrase", status=status)


@pytest.fixture
def shop(tmp_path):
    with ExitStack() as cleanup:
        yield Workshop(tmp_path, cleanup)


def is_out(ecu):
    return until(lambda: "revoked" in ecu.status()["cause"])


@pytest.mark.parametrize("at_hand", ["the new store", "nothing", "the new store, but only later"])
@pytest.mark.slow
def test_back_up_replace_and_restore(shop, at_hand):
    discarded, b_files = shop.take_away("A", "discarded"), shop.take_away("B", "b")
    b = shop.start("B", b_files)
    with shop.service():
        shop.backup()
        cli("keys", "replace", shop.path, "A")
        until(lambda: shop.nodes()["B"] == "joined")
    new_files = shop.path if at_hand == "the new store" else shop.take_away("A", "new")
    shop.lose_the_service()
    shop.restore()
    shop.service()
    until(lambda: "more revocations" in shop.nodes()["B"])
    if at_hand == "the new store, but only later":
        shutil.copytree(new_files.replace("vehicle.toml", "keys/A"), shop.keys / "A")
    said = cli("keys", "recover", shop.path).stdout
    if at_hand == "nothing":
        assert "A is revoked" in said
        cli("keys", "replace", shop.path, "A")
        new_files = shop.path
    with shop.start("A", new_files) as new:
        assert arrives(new, b, DOOR)
    old = shop.start("A", discarded)
    until(lambda: b"bad_proof" in (shop.keys / "@service" / "audit.log").read_bytes())
    assert not old.status()["ready"]
    assert "No ECU" in cli("keys", "recover", shop.path).stdout


def test_an_ecu_that_was_off_at_the_recovery_still_gets_its_revocation_enforced(shop):
    b_files, c_files = shop.take_away("B", "b"), shop.take_away("C", "c")
    shop.backup()
    with shop.service(), shop.start("B", b_files):
        cli("keys", "revoke", shop.path, "C")
        until(lambda: shop.nodes()["B"] == "joined")
    shop.lose_the_service()
    shop.restore()
    shop.service()
    assert cli_json("keys", "recover", shop.path)["revoked"] == []
    c, b = shop.start("C", c_files), shop.start("B", b_files)
    until(lambda: "more revocations" in shop.nodes()["B"])
    assert cli_json("keys", "recover", shop.path) == {"revoked": ["C"], "replaced": [], "witnesses": ["B"]}
    assert arrives(shop.start("A"), b, DOOR)
    assert shop.nodes()["C"] == "revoked"
    c.shutdown()
    assert is_out(shop.start("C", c_files))


def test_past_four_revocations_the_operator_names_the_rest(shop):
    shop.backup()
    cli("keys", "revoke", shop.path, "C")
    for _ in range(4):
        cli("keys", "revoke", shop.path, "A")
    with shop.service(), shop.start("B"):
        until(lambda: shop.nodes()["B"] == "joined")
    shop.lose_the_service()
    assert "--revoke NODE" in shop.restore(status=1).stderr
    assert not (shop.keys / "@service" / "store.json").exists()
    shop.restore("--revoke", "c")
    assert sorted(shop.contents()["revoked"]) == ["A", "C"]


def test_a_replacement_that_was_itself_revoked_does_not_come_back(shop):
    shop.backup()
    cli("keys", "replace", shop.path, "A")
    cli("keys", "revoke", shop.path, "A")
    with shop.service(), shop.start("B"):
        until(lambda: shop.nodes()["B"] == "joined")
    shop.lose_the_service()
    shop.restore()
    assert shop.contents()["revoked"] == ["A"]


def test_nor_one_that_is_replaced_after_the_recovery(shop):
    shop.backup()
    for _ in range(5):
        cli("keys", "replace", shop.path, "A")
    shop.lose_the_service()
    shop.restore()
    cli("keys", "replace", shop.path, "A", "-o", shop.folder / "latest")
    before = shop.contents()
    cli("keys", "recover", shop.path)
    assert shop.contents() == before


@pytest.mark.parametrize("running", [False, True])
def test_a_restore_over_a_newer_store_changes_nothing(shop, running):
    shop.backup()
    cli("keys", "revoke", shop.path, "A")
    if running:
        shop.service()
        until(lambda: cli_json("keys", "status", shop.path)["serving"])
    assert "stays as it is" in shop.restore().stdout
    assert shop.contents()["revoked"] == ["A"]


def test_a_newer_backup_keeps_the_revocations_of_the_store_that_it_replaces(shop):
    shop.backup("first")
    cli("keys", "revoke", shop.path, "A")
    cli("keys", "revoke", shop.path, "A")
    shop.backup()
    shop.lose_the_service()
    shop.restore(name="first")
    cli("keys", "revoke", shop.path, "C")
    shop.restore()
    assert sorted(shop.contents()["revoked"]) == ["A", "C"]


def test_a_damaged_store_is_put_aside_and_every_key_changes(shop):
    shop.backup()
    (shop.keys / "@service" / "store.json").write_text("{")
    shop.restore()
    assert shop.contents()["ledger"]["keys"] == {}
    shop.service()
    a, b, _ = map(shop.start, "ABC")
    until(lambda: not cli_json("keys", "status", shop.path)["pending"])
    assert arrives(a, b, DOOR)
    assert (shop.keys / "@service" / "store.json.damaged").read_text() == "{"


class TestWhatAnEcuProves:
    """The recovery itself, on what a running service would have heard."""

    def lose(self, shop, *orders):
        """Returns the chain that is lost."""
        shop.backup()
        for command, node in map(str.split, orders):
            cli("keys", command, shop.path, node)
        with open_store(load_vehicle(shop.path), "@service", "read") as store:
            chain = records.Testimony(len(store.ledger.chain), store.ledger.chain[-1])
        shop.lose_the_service()
        shop.restore()
        return chain

    def recover(self, shop, named=(), **heard):
        with open_store(vehicle := load_vehicle(shop.path), "@service") as store:
            return recover(vehicle, store, heard, named)

    def test_a_link_of_the_recovery_does_not_pass_for_a_lost_one(self, shop):
        self.recover(shop, B=self.lose(shop, "replace A", "revoke C", "revoke A"))
        assert sorted(shop.contents()["revoked"]) == ["A", "C"]

    @pytest.mark.parametrize("before", ["nothing", "a lie", "a replacement"])
    def test_nothing_hides_a_fifth_revocation(self, shop, before):
        chain, lie = (
            self.lose(shop, "revoke A", *["revoke C"] * 4),
            records.Testimony(1, b"\1" * 8 + bytes(8)),
        )
        if before == "a lie":
            self.recover(shop, A=lie)
        elif before == "a replacement":
            cli("keys", "replace", shop.path, "B")
        with pytest.raises(SecocError, match="--revoke NODE"):
            self.recover(shop, A=lie, B=chain)

    def test_the_operator_names_them_once(self, shop):
        chain = self.lose(shop, "revoke A", *["revoke C"] * 4)
        self.recover(shop, ["A"], B=chain)
        assert self.recover(shop, B=chain._replace(head=bytes(8) + chain.head[8:])).revoked == []

    def test_a_node_that_the_operator_names_is_never_put_back(self, shop):
        shop.backup()
        cli("keys", "replace", shop.path, "A")
        shop.lose_the_service()
        shop.restore("--revoke", "A")
        assert shop.contents()["revoked"] == ["A"]

    @pytest.mark.parametrize("revocations", [0, 0xFFFF_FFFF])
    def test_an_impossible_chain_is_ignored(self, shop, revocations):
        assert self.recover(shop, A=records.Testimony(revocations, b"\1" * 16)) == ([], [], ())


class TestBackupFiles:
    def test_one_holds_no_key_in_the_clear(self, shop):
        shop.backup()
        assert not any(key in (shop.folder / "backup").read_text() for key in shop.contents()["devices"]["A"])

    def test_none_is_written_without_a_passphrase(self, shop):
        result = cli("keys", "backup", shop.path, "-o", shop.folder / "backup", status=2)
        assert "--passphrase-file" in result.stderr
        assert not (shop.folder / "backup").exists()

    def test_the_stores_own_passphrase_will_do(self, shop):
        shop.path.write_text(shop.path.read_text() + '[hsm]\npassphrase_file = "phrase"\n')
        cli("provision", shop.path)
        cli("keys", "backup", shop.path, "-o", shop.folder / "backup")
        shop.lose_the_service()
        cli("keys", "restore", shop.path, shop.folder / "backup")
        assert "chmod 600" in cli("doctor", shop.path, status=1).stdout
        (shop.folder / "phrase").chmod(0o600)
        cli("doctor", shop.path)

    def test_a_wrong_passphrase_and_a_wrong_file_are_named(self, shop):
        shop.backup()
        (shop.folder / "phrase").write_text("wrong")
        assert "passphrase is wrong" in shop.restore(status=2).stderr
        assert "not a backup" in shop.restore(name="keys/A/store.json", status=2).stderr
        assert "folder of a key store" in shop.backup("keys/@service/store.json", status=2).stderr

    @pytest.mark.parametrize("options", [("--id", "VIN2"), ()])
    def test_another_vehicles_is_refused(self, shop, options):
        shop.backup()
        shutil.rmtree(shop.keys)
        cli("provision", shop.path, *options)
        before = shop.contents()
        assert "another vehicle" in shop.restore(status=2).stderr
        assert shop.contents() == before


@pytest.mark.slow
def test_replacing_the_ecu_that_runs_the_service(tmp_path, spawn):
    truck, phrase = write_truck(tmp_path), tmp_path / "phrase"
    phrase.write_text("correct horse")
    cli("provision", truck)
    spawn("bus").expect("listening")
    gateway = spawn("gateway", truck, *QUIET).expect("joined: ")
    with (
        can.Bus("chassis", "secoc", vehicle=truck, node="Brake") as brake,
        can.Bus("body", "secoc", vehicle=truck, node="Dashboard") as dashboard,
    ):
        cli("keys", "backup", truck, "-o", tmp_path / "truck.backup", "--passphrase-file", phrase)
        gateway.kill()
        shutil.rmtree(tmp_path / "keys" / "@service")
        shutil.rmtree(tmp_path / "keys" / "Gateway")
        cli("keys", "restore", truck, tmp_path / "truck.backup", "--passphrase-file", phrase)
        cli("keys", "replace", truck, "Gateway")
        spawn("gateway", truck, *QUIET).expect("joined: ")
        cli("keys", "recover", truck)
        assert arrives(brake, dashboard, frame(0xB0, b"\1\2"), 0x140)
