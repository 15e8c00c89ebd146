"""What the broker shows of an application: what it holds at a switch, and its output."""

from collections import defaultdict
from itertools import zip_longest

from generate import Json

from .application import Application
from .broker import Record

OPEN_WINDOWS = "open windows"
SUPPRESSED = "suppressed"
UNMATCHED = "unmatched"
OPEN_TRANSACTION = "open transaction"
UNREAD = "unread"


def live_keys(changelog: list[Record]) -> list[tuple[int, bytes]]:
    rows = {(it.partition, it.key or b""): it.value for it in changelog}
    return [place for place, value in rows.items() if value is not None]


def has_open_window(window: Json, changelog: list[Record]) -> bool:
    for partition, key in live_keys(changelog):
        now = max(it.timestamp for it in changelog if it.partition == partition)
        if "gap" in window:
            last = int.from_bytes(key[-16:-8], "big") + window["gap"]
        else:
            last = int.from_bytes(key[-12:-4], "big") + window.get("difference", window.get("size", 0) - 1)
        if last + window["grace"] >= now:
            return True
    return False


def held(application: Application, records: dict[str, list[Record]]) -> set[str]:
    """The kinds of unfinished business among the live rows of its changelogs."""

    def changelog(store: str) -> list[Record]:
        return records.get(f"{application.id}-{store}-changelog", [])

    found = set()
    for step in application.case.steps:
        if "window" in step and has_open_window(step["window"], changelog(step.get("store") or step["id"])):
            found.add(OPEN_WINDOWS)
        if step["op"] == "suppress" and live_keys(changelog(f"{step['id']}-store")):
            found.add(SUPPRESSED)
        if step["op"] == "joinStream" and live_keys(changelog(f"{step['id']}-{step['type']}-shared-join-store")):
            found.add(UNMATCHED)
    return found


def by_topic(records: list[Record]) -> dict[str, list[Record]]:
    topics = defaultdict(list)
    for record in records:
        topics[record.topic].append(record)
    return topics


def per_key(records: list[Record]) -> dict[bytes | None, list[str]]:
    keys = defaultdict(list)
    for it in records:
        place = "" if it.key is None else f" in partition {it.partition}"
        keys[it.key].append(f"{it.value!r} at {it.timestamp}{place}")
    # Java places null keys at random, so they have neither a partition nor an order.
    keys[None].sort()
    return keys


def difference(reference: Application, subject: Application, outputs: dict[str, list[Record]]) -> str | None:
    """The first place where the subject's output or internal topics depart from the reference's."""
    for topic in reference.case.topics("to"):
        wanted, found = (per_key(outputs.get(f"{it.id}.{topic}", [])) for it in (reference, subject))
        for key in sorted(wanted.keys() | found.keys(), key=repr):
            for position, (want, got) in enumerate(zip_longest(wanted[key], found[key], fillvalue="nothing")):
                if want != got:
                    return f"{topic}, key {key!r}, record {position}: expected {want}, got {got}"
    javas, ours = ({topic.replace(it.id, "<id>") for topic in it.internal} for it in (reference, subject))
    return f"only one side has {sorted(javas ^ ours)}" if javas != ours else None
