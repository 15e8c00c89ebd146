"""The broker, through Peer.java."""

import json
import subprocess
from base64 import b64decode
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

PARTITIONS = 3
Partition = tuple[str, int]


class Failure(Exception):
    """The run cannot go on."""


@dataclass(frozen=True)
class Record:
    topic: str
    partition: int
    key: bytes | None
    value: bytes | None
    timestamp: int


def partitions(topics: Iterable[str]) -> list[Partition]:
    return [(topic, number) for topic in topics for number in range(PARTITIONS)]


class Broker:
    """Each call ends within the timeouts of Kafka's clients."""

    def __init__(self, java: list[str], address: str) -> None:
        self.address = address
        self.peer = subprocess.Popen([*java, "Peer", address], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self) -> None:
        self.peer.kill()
        self.peer.wait()

    def ask(self, verb: str, items: Iterable[Any]) -> Any:
        assert self.peer.stdin and self.peer.stdout
        self.peer.stdin.write(json.dumps([verb, list(items)]).encode() + b"\n")
        self.peer.stdin.flush()
        if not (answer := self.peer.stdout.readline()):
            raise Failure(f"the broker at {self.address} did not answer `{verb}`")
        return json.loads(answer)

    def create(self, topics: Iterable[str]) -> None:
        self.ask("create", [(topic, PARTITIONS) for topic in topics])

    def topics(self) -> list[str]:
        return sorted(self.ask("topics", []))

    def produce(self, records: Iterable[dict[str, Any]]) -> None:
        """Each has a topic, a partition or None, a key, a value, a timestamp, and a header's name or None."""
        self.ask("produce", records)

    def evict(self, groups: Iterable[str]) -> None:
        """Takes every member out of these groups."""
        self.ask("evict", groups)

    def committed(self, groups: Iterable[str]) -> dict[Partition, int]:
        return {(topic, number): offset for topic, number, offset in self.ask("committed", groups)}

    def ends(self, places: list[Partition]) -> dict[Partition, int]:
        return dict(zip(places, self.ask("ends", places), strict=True))

    def stable_ends(self, places: list[Partition]) -> dict[Partition, int]:
        """Where each partition's first open transaction starts, or else its end."""
        return dict(zip(places, self.ask("stable", places), strict=True))

    def read(self, starts: dict[Partition, int]) -> list[Record]:
        """The committed records from those offsets on, up to any open transaction."""
        ends = self.stable_ends(list(starts))
        spans = [(*place, start, ends[place]) for place, start in starts.items() if start < ends[place]]
        return [
            Record(topic, number, decoded(key), decoded(value), timestamp)
            for topic, number, key, value, timestamp in self.ask("read", spans)
        ]

    def read_all(self, topics: Iterable[str]) -> list[Record]:
        return self.read(dict.fromkeys(partitions(topics), 0))


def decoded(text: str | None) -> bytes | None:
    return None if text is None else b64decode(text)
