"""Find a plug-in by its entry point."""

from typing import Any

from dbc.errors import InputError, SecocError, suggest


def load_plugin(group: str, name: str, what: str, built_in: list[str]) -> Any:
    from importlib.metadata import entry_points

    plugins = entry_points(group=group)
    if name not in plugins.names:
        raise InputError(f"unknown {what} {name!r}{suggest(name, [*built_in, *plugins.names])}")
    try:
        return plugins[name].load()
    except (ImportError, AttributeError) as error:
        raise SecocError(f"the {what} {name!r} does not load: {error}; reinstall its package") from None
