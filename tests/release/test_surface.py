import subprocess
import sys
from pathlib import Path

from tests.support import RELEASE

HERE = Path(__file__).parent


def test_all_that_was_released_is_still_there():
    output = subprocess.run(
        [sys.executable, "-P", HERE / "surface.py"], stdout=subprocess.PIPE, text=True, check=True
    )
    released = (HERE / f"surface-{RELEASE}.txt").read_text().splitlines()
    assert sorted(set(released) - set(output.stdout.splitlines())) == []
