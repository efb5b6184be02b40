import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
def test_all_that_was_released_is_still_there():
    output = subprocess.check_output([sys.executable, "-P", HERE / "surface.py"], text=True)
    released = set((HERE / "surface.txt").read_text().splitlines())
    assert released
    assert sorted(released - set(output.splitlines())) == []
