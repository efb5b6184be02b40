"""Our packages have common names, so a user's own file can hide one."""

from importlib.util import find_spec
from pathlib import Path


def refuse_shadowed(*packages: str) -> None:
    """Python's own error would only say that the user's module is not a package."""
    home = Path(__file__).resolve().parents[1]
    for name in packages:
        spec = find_spec(name)
        found = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        if found and Path(found).resolve() != home / name / "__init__.py":
            raise ImportError(f"{found} hides secoc's package `{name}`; rename it", name=name)
