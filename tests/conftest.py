import gc
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import can
import pytest
from hypothesis import Phase, settings

from secoc.native import choice
from tests.garage import Garage
from tests.support import RELEASE, ROOT, Process, cli, write_truck

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, phases=[Phase.generate]
)
settings.load_profile("seeded")

SOFTHSM = Path("/usr/lib/softhsm/libsofthsm2.so")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Python would otherwise search all collected tests for garbage, and stall a live node for half a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(item.get_closest_marker, ("c", "controllers", "slow", "vcan"))):
            item.add_marker(pytest.mark.timeout(900))


def missing(what):
    (pytest.fail if os.environ.get("SECOC_NO_SKIPS") else pytest.skip)(f"needs {what}")


@pytest.fixture(autouse=True)
def own_sockets(monkeypatch):
    """Each test has a softcan hub and control sockets of its own."""
    with tempfile.TemporaryDirectory(prefix="secoc-") as folder:
        monkeypatch.setenv("SECOC_RUNTIME_DIR", folder)
        monkeypatch.setenv("SECOC_SOFTCAN", f"{folder}/hub")
        yield


@pytest.fixture
def native(monkeypatch):
    if choice.missing():
        missing("the native extension")
    monkeypatch.setenv(choice.SWITCH, "native")


@pytest.fixture(params=["python", "native"])
def plane(request, monkeypatch):
    """The data plane of this process, and of those that it starts."""
    monkeypatch.setenv(choice.SWITCH, request.param)
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture(params=["auto", pytest.param("python", marks=pytest.mark.slow)])
def each_live_plane(request, monkeypatch):
    """For tests with real daemons, which take too long to run twice in `make test`."""
    monkeypatch.setenv(choice.SWITCH, request.param)


@pytest.fixture(scope="session")
def corpus():
    if not Path(os.environ.get("SECOC_CORPUS", ""), "dbc", "j1939-demo.dbc").exists():
        missing("the corpus; set SECOC_CORPUS")
    return Path(os.environ["SECOC_CORPUS"]).resolve()


@pytest.fixture
def program():
    return lambda name: shutil.which(name) or missing(name)


@pytest.fixture
def truck(tmp_path):
    path = write_truck(tmp_path)
    cli("provision", path)
    return path


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """What `spawn` needs to run the released secoc in place of this one."""
    if subprocess.run(["git", "-C", ROOT, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        missing(f"a clone that has the commit {RELEASE}")
    site = tmp_path_factory.mktemp("released")
    install = ["-m", "pip", "install", "--no-deps", "--target", site, f"git+file://{ROOT}@{RELEASE}"]
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    return {"command": (sys.executable, "-P", "-m", "secoc_tools"), "env": {"PYTHONPATH": str(site)}}


@pytest.fixture
def spawn(tmp_path):
    started = []

    def start(*arguments, **options):
        started.append(Process(arguments, tmp_path / f"process-{len(started)}", **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def softhsm_folder(tmp_path_factory):
    """One for the whole process, since the module reads its configuration only as it starts."""
    if not (SOFTHSM.exists() and shutil.which("softhsm2-util")):
        missing("SoftHSM2")
    folder = tmp_path_factory.mktemp("softhsm")
    (folder / "tokens").mkdir()
    (folder / "softhsm2.conf").write_text(f"directories.tokendir = {folder}/tokens\nlog.level = ERROR\n")
    (folder / "pin").write_text("1234\r\n")
    (folder / "pin").chmod(0o600)
    os.environ["SOFTHSM2_CONF"] = str(folder / "softhsm2.conf")
    for label in ("service", "ecu"):
        command = [
            "softhsm2-util",
            "--init-token",
            "--free",
            "--label",
            label,
            "--pin",
            "1234",
            "--so-pin",
            "5678",
        ]
        subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.fixture
def token(softhsm_folder):
    return lambda label="ecu": {
        "module": str(SOFTHSM),
        "token": label,
        "pin_file": str(softhsm_folder / "pin"),
    }


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """examples/plugins, as pip would install it."""
    import tomllib

    source = Path(__file__).parent.parent / "examples" / "plugins"
    groups = tomllib.loads((source / "pyproject.toml").read_text())["project"]["entry-points"]
    info = tmp_path / "site" / "secoc_example_plugins-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: secoc-example-plugins\nVersion: 1\n")
    lines = [
        f"[{group}]\n" + "".join(f"{n} = {t}\n" for n, t in points.items())
        for group, points in groups.items()
    ]
    (info / "entry_points.txt").write_text("".join(lines))
    monkeypatch.syspath_prepend(source)
    monkeypatch.syspath_prepend(info.parent)


@pytest.fixture
def open_bus(spawn):
    """A raw softcan bus, or with a vehicle and a node a secured one."""
    spawn("bus").expect("listening")
    with ExitStack() as stack:

        def open_one(channel, vehicle=None, node=None):
            options = (
                {"interface": "secoc", "vehicle": vehicle, "node": node} if node else {"interface": "softcan"}
            )
            return stack.enter_context(can.Bus(channel=channel, **options))

        yield open_one


@pytest.fixture
def garage(tmp_path, open_bus):
    with closing(Garage(tmp_path)) as made:
        yield made
