"""Take the commands and programs out of the manual's pages, and run them."""

import re
import shlex
import subprocess
import sys
import textwrap

from tests.support import PATIENCE_S, ROOT


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?) *```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def shell(script, status=0):
    """With `secoc` and `python` as this installation's."""
    names = f'python() {{ "{sys.executable}" "$@"; }}\nsecoc() {{ python -m secoc_tools "$@"; }}\n'
    done = subprocess.run(
        ["bash", "-ec", names + script], text=True, capture_output=True, timeout=10 * PATIENCE_S
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Terminals:
    """Takes a page's `secoc` commands in their order, so that none goes untested."""

    def __init__(self, page, spawn):
        lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
        commands = (shlex.split(line.removesuffix("&"), comments=True) for line in lines)
        self.left, self._spawn = [words[1:] for words in commands if words[:1] == ["secoc"]], spawn

    def start(self, command):
        arguments = self.left.pop(0)
        assert " ".join(arguments).startswith(command)
        return self._spawn(*arguments)

    def run(self, *commands, status=0):
        for command in commands:
            process = self.start(command)
            assert process.wait() == status, process.err
        return process
