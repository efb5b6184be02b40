"""The `secoc` command. It only parses and prints, and each command imports only what it needs."""

import logging
import os
import sys
from importlib import import_module
from typing import Any

import click

from dbc.errors import InputError, SecocError, printable
from dbc.files import cannot, describe

_MODULES = {
    "planning": ("plan", "check"),
    "exports": ("export-dbc", "export-arxml"),
    "versions": ("diff", "upgrade"),
    "factory": ("provision",),
    "keys": ("keys", "enrol"),
    "she": ("she",),
    "firmware": ("generate",),
    "suppliers": ("kit", "restbus", "test-ecu"),
    "logs": ("protect", "verify", "explain", "export-wireshark"),
    "live": ("dump", "send", "top"),
    "daemons": ("keyserver", "gateway", "proxy", "bus"),
    "tools": ("demo", "simulate", "doctor", "bench"),
}
_MODULE_OF = {command: module for module, commands in _MODULES.items() for command in commands}
_JOBS = {
    "Try it": ("demo", "doctor"),
    "Plan a vehicle": ("plan", "check", "diff", "upgrade", "simulate", "bench", "export-dbc", "export-arxml"),
    "Key it": ("provision", "keys", "enrol", "she"),
    "Build and test an ECU": ("generate", "kit", "restbus", "test-ecu"),
    "Run it": ("keyserver", "gateway", "proxy", "bus"),
    "Watch a live bus": ("dump", "send", "top"),
    "Work on recordings": ("verify", "explain", "protect", "export-wireshark"),
}


class _Printable(logging.Formatter):
    """Libraries quote the user's files in their warnings."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _import_can_quickly() -> None:
    """python-can loads asammdf wherever that is installed, which takes half a second and 60 MB."""
    if "asammdf" not in sys.modules:
        sys.modules["asammdf"] = None  # type: ignore[assignment]
        try:
            import_module("can")
        finally:
            del sys.modules["asammdf"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if os.name == "nt":
            raise click.ClickException("secoc does not run on Windows; use Linux")
        _import_can_quickly()
        module = _MODULE_OF.get(cmd_name)
        return module and getattr(import_module(f"secoc_tools.cli.{module}"), cmd_name.replace("-", "_"))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        column = max(map(len, _MODULE_OF))
        for job, names in _JOBS.items():
            summaries = (self.get_command(ctx, name).get_short_help_str(200) for name in names)
            with formatter.section(job):
                formatter.write_dl(
                    [(name.ljust(column), text) for name, text in zip(names, summaries, strict=True)]
                )

    def invoke(self, ctx: click.Context) -> Any:
        if logging.lastResort:
            logging.lastResort.setFormatter(_Printable())
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # as after `| head`, so the work is not done, or its verdict not known
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(1)
        except SecocError as error:
            click.echo("\n".join(f"secoc: {line}" for line in str(error).split("\n")), err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except MemoryError:
            click.echo("secoc: out of memory; free some, or use a smaller vehicle", err=True)
            ctx.exit(1)
        except OSError as error:
            cause = cannot("use", error.filename, error) if error.filename else describe(error)
            click.echo(f"secoc: {printable(cause)}", err=True)
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="secoc")
def main() -> None:
    """Authenticated CAN and CAN FD for Linux ECUs, gateways and microcontrollers.

    Exit status: 0 fine; 1 a check found something, or the work failed; 2 unusable input or usage.

    \b
    Example:
      secoc plan chassis.dbc -o vehicle
      secoc provision vehicle/vehicle.toml
    """
