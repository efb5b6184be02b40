"""What we export, others can read, and we read back as the same wire."""

import random
from pathlib import Path

import autosar_data
import canmatrix.formats
import cantools
import pytest

from dbc.config.load import load_vehicle
from dbc.frames import EXTENDED, ID_MASK, frame_text, padded
from dbc.message import Secured
from tests.arxml import boxed
from tests.support import KEY, MIXED, cli, cli_json, message, write_truck, write_vehicle

CORPUS = [
    *(
        f"dbc/{name}.dbc"
        for name in ("New_Eagle_DBW_3.4", "ford_lincoln_base_pt", "hyundai_2015_ccan", "j1939-demo")
    ),
    *(
        f"dbc/{name}.dbc"
        for name in ("tesla_Model3CAN", "toyota_new_mc_pt_generated", "toyota_secoc_pt", "vw_mqbevo")
    ),
    "arxml/system-4.2.arxml",
    "arxml/ARXMLSecuredPDUTest.arxml",
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("key.hex").write_text(KEY.hex())


def exported(vehicle, *options):
    """It passes a strict parser, has no broken reference, and has its elements in the schema's order."""
    cli("export-arxml", vehicle, "-o", "out.arxml", *options)
    model = autosar_data.AutosarModel()
    model.load_file("out.arxml", True)
    assert model.check_references() == []
    orders = {}
    for _, element in model.elements_dfs:
        parts = [part.element_name for part in element.sub_elements]
        if len(set(parts)) > 1 and not element.element_name.endswith(("ELEMENTS", "INSTANCES")):
            if element.element_name not in orders:
                orders[element.element_name] = [
                    each.element_name for each in element.list_valid_sub_elements()
                ]
            assert parts == sorted(parts, key=orders[element.element_name].index), element.xml_path
    return model


def wire(path):
    def facts(each):
        frames = each.frames(), each.container, each.by_pgn
        return (*frames, each.layout, each.key, each.scheme) if isinstance(each, Secured) else frames

    (bus,) = load_vehicle(path).buses.values()
    return {(each.id, each.within and each.name): facts(each) for each in bus.messages.values()}, bus.sync


def record(path):
    """One payload for each secured message that has frames of its own, or that a frame holds."""
    vehicle, rng, lines = load_vehicle(path), random.Random(1), []
    (bus,) = vehicle.buses.values()
    for each in (each for each in bus.messages.values() if not (each.within or each.by_transport)):
        data = rng.randbytes(each.length)
        if each.container:
            data = each.container.join((s.place, rng.randbytes(s.length)) for s in each.container.slots[:3])
        if isinstance(each, Secured) or each in bus.guarded:
            data = data.ljust(padded(len(data)), b"\0") if each.fd else data
            lines.append(f"({len(lines) / 10:.6f}) can0 {frame_text(each.id, data, each.flags)}\n")
    Path("plain.log").write_text("".join(lines))
    keys = [f"--key={name}=key.hex" for name in vehicle.static_keys]
    return keys, cli_json("protect", path, "plain.log", "-o", "secured.log", *keys)["protected"]


def check_the_way_back(path):
    exported(path)
    cli("export-dbc", path, "-o", "out.dbc")
    keys, protected = record(path)
    for file in ("out.arxml", "out.dbc"):
        cli("plan", file, "-o", "back", "--fresh", status=None)
        assert wire("back") == wire(path), file
        report = cli_json("verify", "back", "secured.log", *keys)
        assert (report["verified"], report["rejected"]) == (protected, 0)
    ours = {(m.frame_id, m.length) for m in cantools.database.load_file("out.dbc", strict=False).messages}
    (theirs,) = canmatrix.formats.loadp("out.arxml").values()
    assert {(each.arbitration_id.id, each.size) for each in theirs.frames} == ours


@pytest.mark.slow
@pytest.mark.parametrize("name", CORPUS)
def test_a_corpus_vehicle(corpus, name):
    cli(
        "plan",
        corpus / name,
        "--static",
        "-o",
        "v",
        "--except=FRAME_test*" if "Test" in name else "--fresh",
        status=None,
    )
    check_the_way_back("v")
    cli("plan", "out.arxml", "-o", "back", "--fresh", status=None)
    before, after = (next(iter(load_vehicle(each).buses.values())) for each in ("v", "back"))
    for each in (each for each in before.messages.values() if not each.within):
        data = random.Random(each.id).randbytes(each.length)
        values = list(after.message_at(each.id).decode(data).values())
        assert sorted(map(str, values)) == sorted(map(str, each.decode(data).values())), each.name


@pytest.mark.parametrize(
    "settings",
    [
        "",
        'carrier = "companion"\nlink_bits = 8\nlink_position_bits = 4\nheader_bytes = 1',
        'carrier = "companion"\narea_offset_bytes = 1\narea_length_bytes = 2',
        'carrier = "inline"\nheader_bytes = 1',
        'carrier = "append"\nheader_bytes = 2',
        'carrier = "append"\nheader_bytes = 1\ndynamic_length = false\nbrs = false',
        'carrier = "isotp"',
        'profile = "autosar-2"',
        'profile = "toyota"',
        'profile = "autosar-3"\nsync = { master = "B", trip_bits = 16, reset_bits = 20 }',
        'data_id_bytes = 4\nmac_truncation = "low"\nmessages.Door.data_id = 0x12345678',
    ],
)
def test_each_setting(tmp_path, settings):
    dbc = (
        message(length=8)
        + message("Lamp", 0x200)
        + message("Far", EXTENDED | 0x12345 & ID_MASK, 8, receivers="B,C")
    )
    tables = "messages.Far.data_id = 9\n" + "messages.Door.data_id = 7\n" * ("Door" not in settings)
    toml = f'data_bitrate = 2_000_000\nkey = "ours"\nplain = ["Lamp"]\n{tables}{settings}'
    check_the_way_back(write_vehicle(tmp_path, toml, dbc))


@pytest.mark.parametrize(("inner", "outer"), [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize("header", ["SHORT", "LONG", "NO"])
def test_containers(tmp_path, header, inner, outer):
    car = boxed(header, inner=inner, outer=outer, little_endian=header == "LONG", CONTAINER_TIMEOUT=0.02)
    cli("plan", car.write(tmp_path), "--static", "-o", "v")
    check_the_way_back("v")


def test_under_session_keys_it_has_only_frames_and_can_be_planned_again(tmp_path):
    truck = load_vehicle(write_truck(tmp_path))
    tags = {element.element_name for _, element in exported(truck.path).elements_dfs}
    assert "SECURED-I-PDU" not in tags and "CAN-FRAME" in tags
    cli("export-dbc", truck.path, "-o", "out")
    for files in (["out.arxml"], sorted(Path("out").iterdir())):
        cli("plan", *files, "-o", "back", "--fresh", status=None)
        back = load_vehicle("back")
        assert {(m.label, m.layout.length) for m in back.secured} >= {
            (m.label, m.layout.length) for m in truck.secured if m.carrier != "inline"
        }
        assert not any(name.startswith("SecOC_") for bus in back.buses.values() for name in bus.messages)


def test_an_extract_has_one_ecu_and_its_frames(tmp_path):
    exported(MIXED)
    truck = load_vehicle(write_truck(tmp_path))
    model = exported(truck.path, "--node", "brake")
    named = [model.get_element_by_path(path) for path, _ in model.identifiable_elements]
    assert [each.item_name for each in named if each.element_name == "ECU-INSTANCE"] == ["Brake"]
    frames = {each.item_name for each in named if each.element_name == "CAN-FRAME"}
    role = truck.role("Brake")
    assert {m.name for m in role.sends + role.receives} <= frames and "EngineStatus" not in frames
