import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_all_that_was_released_is_still_there():
    output = subprocess.check_output([sys.executable, "-P", HERE / "surface.py"], text=True)
    released = {fact for file in HERE.glob("surface-*.txt") for fact in file.read_text().splitlines()}
    assert released
    released -= set(
        (HERE / "broken.txt").read_text().splitlines()
    )  # CHANGELOG.md has the upgrade step for each
    assert sorted(released - set(output.splitlines())) == []
