"""What `generate` writes must compile, and be as large as it says."""

import pytest

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from dbc.errors import InputError
from secoc_tools.firmware.folder import LIBRARY, node_files
from secoc_tools.firmware.footprint import footprint
from secoc_tools.firmware.tables import Tables
from tests.c.build import HERE, SOURCES, WARNINGS, run
from tests.c.cortex_m import measure
from tests.support import FIRMWARE, cli, message, write_vehicle

pytestmark = pytest.mark.c

CORPUS = [
    "dbc/New_Eagle_DBW_3.4.dbc",
    "dbc/ford_lincoln_base_pt.dbc",
    "dbc/hyundai_2015_ccan.dbc",
    "dbc/j1939-demo.dbc",
    "dbc/tesla_Model3CAN.dbc",
    "dbc/toyota_new_mc_pt_generated.dbc",
    "dbc/toyota_secoc_pt.dbc",
    "dbc/vw_mqbevo.dbc",
    "arxml/system-4.2.arxml",
]


@pytest.mark.parametrize("name", CORPUS)
def test_every_node_of_the_corpus_compiles(corpus, tmp_path, name):
    cli("plan", corpus / name, "-o", tmp_path, status=None)
    vehicle, configs = load_vehicle(tmp_path), set()
    for role in vehicle.roles.values():
        if any(each.within for each in (*role.sends, *role.receives)):
            with pytest.raises(InputError, match="a C node has no secured PDUs in containers"):
                Tables(vehicle, role)
            continue
        files = node_files(Tables(vehicle, role))
        for file, text in files.items():
            (tmp_path / file).write_text(text)
        config = files["secoc_config.h"].partition("*/")[2]
        sources = [] if config in configs else ["-fsyntax-only", *SOURCES]
        run("gcc", *WARNINGS, "-I.", "-I", LIBRARY / "include", "-c", "secoc_node.c", *sources, cwd=tmp_path)
        configs.add(config)
    assert configs


@pytest.mark.parametrize(
    ("path", "node", "joining"),
    [(SAMPLE_TRUCK, "Engine", True), (SAMPLE_TRUCK, "Retarder", False), (FIRMWARE, "Camera", True)],
)
def test_it_is_as_large_as_generate_says_and_has_a_small_stack(tmp_path, path, node, joining):
    vehicle = load_vehicle(path)
    tables = Tables(vehicle, vehicle.role(node), joining=joining)
    said, found = footprint(tables), measure(tables, tmp_path)
    assert said.ram_bytes == found.ram_bytes
    assert said.table_bytes == found.table_bytes
    assert said.code_bytes == pytest.approx(found.code_bytes, rel=0.03)
    assert found.stack_bytes < 512


def test_it_takes_no_more_than_memory_functions_from_the_c_library_and_has_no_state(tmp_path):
    folders = f"-I{HERE / 'everything'}", f"-I{LIBRARY / 'include'}"
    run("gcc", "-O2", "-ffreestanding", "-fno-pic", *folders, "-r", *SOURCES, "-o", tmp_path / "all.o")
    symbols = [line.split()[-2:] for line in run("nm", tmp_path / "all.o").splitlines()]
    assert {name for kind, name in symbols if kind not in "TtRr"} <= {"memcpy", "memset", "memmove"}


def test_names_and_comments_stay_text(tmp_path):
    comment = "*/ #error comment ??/\n#error line \\\\ /* é \u202e"
    dbc = message("Door") + message("DOOR_", 0x101) + message("int", 0x102) + f'CM_ BO_ 256 "{comment}";\n'
    channel = 'a"b\\??/ */ %s é'
    toml = f"channel = '{channel}'\nsender = '*/ é \\'\n" + "".join(
        f"messages.{n} = {{}}\n" for n in ("Door", "DOOR_", "int")
    )
    path = write_vehicle(tmp_path, toml, dbc, 'key_service.node = "S"')
    cli("generate", path, "--node", "*/ é \\", "-o", tmp_path / "node")
    (tmp_path / "show.c").write_text(
        '#include <stdio.h>\n#include "secoc_node.h"\n'
        'int main(void) { printf("%s|%s|%u", SECOC_NODE_NAME, secoc_bus_channels[0], SECOC_CAN_ID_int); }\n'
    )
    sources = "../show.c", "secoc_node.c", *SOURCES
    run("gcc", *WARNINGS, "-I.", "-Iinclude", *sources, "-o", "show", cwd=tmp_path / "node")
    assert run(tmp_path / "node" / "show") == f"*/ é \\|{channel}|258"


def test_a_cpp_program_builds_with_cmake_and_clang(truck, tmp_path):
    cli("generate", truck, "--node", "Engine", "-o", tmp_path / "engine")
    cli("keys", "export", truck, "Engine", "-o", tmp_path / "engine.img")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(ecu C CXX)\n"
        "add_compile_options(-Wall -Wextra -Wconversion -Werror)\nadd_subdirectory(engine)\n"
        f"add_executable(ecu {HERE / 'program.cpp'})\ntarget_link_libraries(ecu secoc_linux)\n"
    )
    run("cmake", "-B", "build", "-DCMAKE_C_COMPILER=clang", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    printed = run(tmp_path / "build" / "ecu", tmp_path / "engine.img", timeout=20)
    assert printed == "Engine sends EngineStatus\n"
