"""The folder that `generate` writes: the library and its ports as they are shipped, and one node's files."""

from pathlib import Path

from dbc.errors import InputError, SecocError, some
from dbc.files import cannot, write_bytes
from secoc_tools.firmware.headers import LIBRARY, config_header, node_header
from secoc_tools.firmware.source import node_source
from secoc_tools.firmware.tables import Tables

_MARK = "secoc_node.h"


def node_files(tables: Tables) -> dict[str, str]:
    return {
        _MARK: node_header(tables),
        "secoc_node.c": node_source(tables),
        "secoc_config.h": config_header(tables),
    }


def write_folder(tables: Tables, folder: Path) -> None:
    """A file that would not change is left alone, so that `make` has nothing to do for it."""
    files = {name: text.encode() for name, text in node_files(tables).items()}
    files |= {
        str(path.relative_to(LIBRARY)): path.read_bytes()
        for path in sorted(LIBRARY.rglob("*"))
        if path.is_file()
    }
    in_the_way = [name for name in files if (folder / name).exists()]
    if in_the_way and _MARK not in in_the_way:
        raise InputError(
            f"{folder} has its own {some(in_the_way)}; generate into a folder that holds nothing else"
        )
    for name, content in files.items():
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SecocError(cannot("make", path.parent, error)) from None
        if not (path.is_file() and path.read_bytes() == content):
            write_bytes(path, content)
