"""One case under one application id: its names, files and inputs."""

import json
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from generate import Json

from .broker import PARTITIONS
from .cases import Case

# Both programs read the same file.
SETTINGS = {
    "processing.guarantee": "exactly_once_v2",
    "statestore.cache.max.bytes": 0,
    "linger.ms": 0,
    # Metrics are much of what a Java client does to start.
    "enable.metrics.push": "false",
    "metric.reporters": "",
    # A century, or the broker would delete windows from 1970.
    "windowstore.changelog.additional.retention.ms": 100 * 365 * 86_400_000,
    # A busy machine must not cause a restart of its own. After a kill, these are waited out.
    "session.timeout.ms": 30_000,
    "transaction.timeout.ms": 40_000,
    # Nor a failure to start. Java passes over these two.
    "start.timeout.ms": 120_000,
    "group.join.timeout.ms": 120_000,
}


@dataclass(eq=False)
class Application:
    case: Case
    id: str
    folder: Path
    # How many of the inputs have been produced.
    fed: int = 0
    # Its changelogs and repartition topics.
    internal: list[str] = field(default_factory=list)
    # What it held at a switch.
    held: set[str] = field(default_factory=set)
    problem: str | None = None

    def fail(self, problem: str) -> None:
        self.problem = self.problem or problem

    def topics(self, *ops: str) -> list[str]:
        return [f"{self.id}.{topic}" for topic in self.case.topics(*ops)]

    def repartition_topics(self) -> list[str]:
        return [topic for topic in self.internal if not topic.endswith("-changelog")]

    def sources(self) -> list[str]:
        """The topics for which it commits offsets."""
        return self.topics("stream", "table") + self.repartition_topics()

    def arguments(self, address: str, state: str) -> list[str]:
        """Writes the files that `run` takes."""
        steps = [{**it, "topic": f"{self.id}.{it['topic']}"} if "topic" in it else it for it in self.case.steps]
        settings = {"application.id": self.id, "bootstrap.servers": address, "state.dir": self.folder / state}
        # Java applications that start together would race to create it, and the loser fails.
        (self.folder / state).mkdir(exist_ok=True)
        case, config = self.folder / f"{self.id}.json", self.folder / f"{self.id}.properties"
        case.write_text(json.dumps({"steps": steps, "inputs": self.case.inputs, "switches": self.case.switches}))
        config.write_text("".join(f"{key}={value}\n" for key, value in (settings | SETTINGS).items()))
        return [str(case), "--config", str(config)]

    def next_input(self, header: str | None = None) -> Json:
        topic, key, value, timestamp = self.case.inputs[self.fed]
        # The producer would place a null key at random.
        partition = self.fed % PARTITIONS if key is None else None
        self.fed += 1
        place = {"topic": f"{self.id}.{topic}", "partition": partition}
        return {**place, "key": key, "value": value, "timestamp": timestamp, "header": header}

    def global_rows(self) -> Json:
        """What its global tables hold once they have caught up."""
        tables = {}
        for table in self.case.topics("globalTable"):
            rows = {key: value for topic, key, value, _ in self.case.inputs[: self.fed] if topic == table}
            tables[f"{self.id}.{table}"] = {k: v for k, v in rows.items() if k is not None and v is not None}
        return tables

    def java_files(self) -> dict[Path, bytes]:
        """A digest of each file in its state directory, outside Millbeck's folder."""
        root = self.folder / "state" / self.id
        files = (it for it in root.rglob("*") if it.is_file() and not it.is_relative_to(root / "millbeck"))
        return {file: sha256(file.read_bytes()).digest() for file in files}
