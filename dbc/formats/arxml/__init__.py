"""Read the buses of ARXML files."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from xml.etree.ElementTree import Element

from dbc.database import Database, Location, Repair
from dbc.errors import InputError, check_limit, spelled, suggest
from dbc.files import read_text
from dbc.formats.arxml.cluster import CLUSTERS, ClusterReader, frame_triggerings
from dbc.formats.arxml.model import File, Model
from dbc.frames import id_text
from dbc.limits import MAX_ARXML_BYTES

_PLAINLY_READ = {
    "secured",
    "carrier",
    "data_id",
    "mac_bits",
    "freshness_bits",
    "freshness_full_bits",
    "length_bytes",
}


def read_arxml(location: Location) -> Database:
    files = _files((location.path, *location.others))
    model = Model(files)
    clusters = _clusters(model)
    if location.as_before_format_3 or not clusters:
        if database := _through_cantools(location, model, clusters):
            return database
        if not clusters:
            raise InputError(f"{location.path}: has no CAN frame; give the files of a system description too")
    if location.cluster is None and len(clusters) > 1:
        raise InputError(
            f"{location.path}: holds the clusters {', '.join(clusters)}; set `cluster` on the bus"
        )
    if (name := spelled(location.cluster or next(iter(clusters)), clusters)) is None:
        hint = suggest(location.cluster or "", clusters)
        raise InputError(f"{location.path}: has no cluster {location.cluster!r}{hint}")
    return ClusterReader(model, clusters[name]).read()


def buses_in(paths: Sequence[Path]) -> list[Location]:
    """Files that refer to each other, or that have a frame in common, describe the same buses."""
    files = _files(tuple(dict.fromkeys(paths)))
    framed = {
        file: {path for path, each in file.named if each.tag.endswith("FRAME-TRIGGERING")} for file in files
    }
    groups: list[list[File]] = []
    for file in (each for each in files if framed[each]):
        joined = [group for group in groups if any(_belong_together(file, other, framed) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([*(other for group in joined for other in group), file])
    if not groups:
        return [Location(file.path) for file in files]
    locations = []
    for group in groups:
        first, *others = group + [file for file in files if not framed[file]]
        names = _clusters(Model([first, *others])) or [None]
        locations += [
            Location(first.path, name, others=tuple(each.path for each in others)) for name in names
        ]
    return locations


def _belong_together(one: File, other: File, framed: dict[File, set[str]]) -> bool:
    named = {file: {path for path, _ in file.named} for file in (one, other)}
    return bool(framed[one] & framed[other]) or any(
        not named[there].isdisjoint(here.references - named[here])
        for here, there in ((one, other), (other, one))
    )


def _files(paths: tuple[Path, ...]) -> list[File]:
    texts, left = [], MAX_ARXML_BYTES
    for path in paths:
        texts.append(read_text(path, MAX_ARXML_BYTES))
        left -= len(texts[-1])
        check_limit(path, MAX_ARXML_BYTES - left, MAX_ARXML_BYTES, "bytes in a bus's files together")
    return _parsed(paths, tuple(texts))


@lru_cache(maxsize=1)  # each cluster asks for the same files
def _parsed(paths: tuple[Path, ...], texts: tuple[str, ...]) -> list[File]:
    return list(map(File, paths, texts))


def forget() -> None:
    """A node would otherwise keep the files in memory for as long as it runs."""
    _parsed.cache_clear()


def _clusters(model: Model) -> dict[str, Element]:
    """Those that have a frame. Two of one name go by their paths."""
    found = [cluster for cluster in model.of_kind(*CLUSTERS) if frame_triggerings(model, cluster)]
    names = [model.name(cluster) for cluster in found]
    return {
        name if names.count(name) == 1 else model.path(cluster): cluster
        for name, cluster in zip(names, found, strict=True)
    }


def _through_cantools(location: Location, model: Model, clusters: dict[str, Element]) -> Database | None:
    """With a finding for all that this reading misses of the bus's security."""
    from dbc.formats.arxml.through_cantools import read_with_cantools

    found = None if location.others else read_with_cantools(location.path, location.cluster)
    if found is None:
        return None
    database, cluster = found
    missed = []
    if cluster in clusters:
        known = {each.id: each for each in database.messages.values()}
        whole = ClusterReader(model, clusters[cluster]).read()
        missed += [repair.text for repair in whole.unread]
        for each in whole.messages.values():
            if each.id not in known:
                missed.append(f"the frame {each.name} ({id_text(each.id)}) is not read")
            elif each.unsupported or (
                each.security and (each.within or each.security.keys() - _PLAINLY_READ)
            ):
                missed.append(f"the security of {each.name} is not read in full")
        missed = [
            f"{text}; this vehicle reads its ARXML as secoc 0.2 did, until `secoc plan --from`"
            for text in missed
        ]
    elif any("/SecOC" in reference for reference in model.files[0].references):
        missed.append(
            "its SecOC settings are an ECU's own, which secoc does not read; give the system description"
        )
    unread = tuple(Repair(str(location.path), 0, "unread", text) for text in missed)
    return replace(database, repairs=unread, unread=unread)
