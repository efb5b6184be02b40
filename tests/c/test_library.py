"""On Linux a node is an ordinary library: it is installed, found, and put in one program with another."""

import os
import subprocess

import pytest

from tests.c.build import HERE, run
from tests.support import PATIENCE_S, ROOT, cli, frame, message, offer, until, write_vehicle

pytestmark = pytest.mark.c

PROGRAM = HERE / "two_nodes.c"
NODES = "engine", "gearbox"


@pytest.fixture
def generated(truck, tmp_path, spawn):
    for name in NODES:
        cli("generate", truck, "--node", name, "--prefix", name, "-o", tmp_path / name)
        cli("keys", "export", truck, name, "-o", tmp_path / f"{name}.img")
    spawn("bus").expect("listening")


def talks(program, folder):
    images = [folder / f"{name}.img" for name in NODES]
    return set(run(program, *images, timeout=PATIENCE_S).splitlines()) == {"Gearbox got EngineStatus"}


def project(folder, finding, target):
    nodes = "".join(
        f"{finding.format(name)}\nadd_library(my_{name} SHARED {PROGRAM})\n"
        f"target_compile_definitions(my_{name} PRIVATE NODE={name})\n"
        f"target_link_libraries(my_{name} PRIVATE {target.format(name)})\n"
        for name in NODES
    )
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.13)\nproject(both C)\n{nodes}"
        f"add_executable(both {PROGRAM})\ntarget_link_libraries(both my_engine my_gearbox)\n"
    )


def test_two_nodes_in_one_cmake_build_and_then_installed(generated, tmp_path):
    installed, user = tmp_path / "installed", tmp_path / "user"
    project(tmp_path, "add_subdirectory({0})", "secoc_{0}_linux")
    run("cmake", "-B", "build", f"-DCMAKE_INSTALL_PREFIX={installed}", cwd=tmp_path)
    run("cmake", "--build", "build", "--target", "install", cwd=tmp_path)
    assert talks(tmp_path / "build" / "both", tmp_path)

    user.mkdir()
    project(user, "find_package(secoc_{0} REQUIRED)", "secoc::secoc_{0}_linux")
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={installed}", cwd=user)
    run("cmake", "--build", "build", cwd=user)
    assert talks(user / "build" / "both", tmp_path)
    assert (installed / "lib" / "pkgconfig" / "secoc_engine.pc").exists()


def test_with_make_and_pkg_config_and_psa(generated, tmp_path):
    environment, libraries = os.environ | {"PKG_CONFIG_PATH": str(tmp_path / "lib" / "pkgconfig")}, []
    for name in NODES:
        run("make", "-C", tmp_path / name, "install", f"PREFIX={tmp_path}", "PSA=1", "CFLAGS=-O0")
        options = run("pkg-config", "--cflags", f"secoc_{name}", env=environment).split()
        run("gcc", *options, f"-DNODE={name}", "-c", PROGRAM, "-o", tmp_path / f"{name}.o")
        libraries += run("pkg-config", "--libs", f"secoc_{name}", env=environment).split()
    run("gcc", PROGRAM, *(f"{name}.o" for name in NODES), *libraries, "-o", "both", cwd=tmp_path)
    assert talks(tmp_path / "both", tmp_path)


def test_two_nodes_with_no_prefix_are_refused(tmp_path):
    for name in NODES:
        cli("generate", ROOT / "dbc" / "truck", "--node", name, "-o", tmp_path / name)
    project(tmp_path, "add_subdirectory({0})", "secoc_linux")
    done = subprocess.run(["cmake", "-B", "build"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "--prefix" in done.stderr


def test_counters_stay_in_the_image_through_a_kill_and_a_new_export(tmp_path, spawn, open_bus):
    toml = 'messages.Door = { profile = "autosar-1", key = "k", data_id = 1 }'
    path, image = write_vehicle(tmp_path, toml, message("Door")), tmp_path / "b.img"
    cli("provision", path)
    cli("generate", path, "--node", "B", "-o", tmp_path / "b")
    cli("keys", "export", path, "B", "-o", image)
    run("make", "-C", tmp_path / "b", "CFLAGS=-O0 -Wall -Wextra -Wconversion -Werror")
    sender, wire, other = open_bus("pt", path, "A"), open_bus("pt"), open_bus("other")
    node = spawn(image, command=[tmp_path / "b" / "secoc-node"]).expect("listening")
    until(lambda: offer(sender, frame(0x100, b"open")) or "100#6F70656E" in node.out)
    node.kill()
    cli("keys", "export", path, "B", "-o", image)
    node = spawn(image, "softcan:other", command=[tmp_path / "b" / "secoc-node"]).expect("listening")
    other.send(wire.recv(PATIENCE_S))
    assert not node.expect("Door: rejected: resync").out
