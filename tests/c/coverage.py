"""python -m tests.c.coverage FOLDER: list the library's branches that no test has taken, and fail if any."""

import json
import sys
from pathlib import Path

from tests.c.build import HERE, LIBRARY, SOURCES, run

folder = Path(sys.argv[1])
profile, library = folder / "merged.profdata", folder / "everything.so"
run("llvm-profdata-14", "merge", *folder.glob("*.profraw"), "-o", profile)
options = "-fprofile-instr-generate", "-fcoverage-mapping", "-shared", "-fPIC"
run("clang", *options, "-I", HERE / "everything", "-I", LIBRARY / "include", *SOURCES, "-o", library)
(report,) = json.loads(run("llvm-cov-14", "export", library, f"-instr-profile={profile}"))["data"]

# A header's function is compiled into each file that uses it, so the counts of one branch are added up.
counts = {}
for function in report["functions"]:
    for line, column, _, end, taken, not_taken, file, *_ in function["branches"]:
        place = function["filenames"][file], line, column, end
        counts[place] = [
            sum(pair) for pair in zip(counts.get(place, (0, 0)), (taken, not_taken), strict=True)
        ]

missed = 0
for (path, line, column, end), ways in sorted(counts.items()):
    text = Path(path).read_text().splitlines()[line - 1][column - 1 : end - 1]
    for way, count in zip(("true", "false"), ways, strict=True):
        if not count:
            missed += 1
            print(f"{Path(path).name}:{line}: never {way}: {text}")
print(f"{2 * len(counts) - missed} of {2 * len(counts)} branches were taken")
sys.exit(bool(missed))
