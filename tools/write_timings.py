"""Write the C library's header of timings, with those of dbc/timings.py that its sources name."""

from pathlib import Path

from dbc import timings

HEADER = Path(__file__).parents[1] / "secoc" / "c" / "src" / "timings.h"


def header():
    sources = "".join(path.read_text() for path in HEADER.parents[2].rglob("*.[ch]") if path != HEADER)
    lines = []
    for name, value in vars(timings).items():
        if name.endswith("_S"):
            name, value = name.removesuffix("_S") + "_MS", round(1000 * value)
        if name.isupper() and f"SECOC_{name}" in sources:
            lines.append(f"#define SECOC_{name} {value:d}U\n")
    return (
        "/* Written by tools/write_timings.py. dbc/timings.py explains each. */\n"
        f"#ifndef SECOC_TIMINGS_H\n#define SECOC_TIMINGS_H\n\n{''.join(lines)}\n#endif\n"
    )


if __name__ == "__main__":
    HEADER.write_text(header())
