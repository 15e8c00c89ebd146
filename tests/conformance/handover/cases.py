"""Fresh cases, kept off the ground where a restart or a partition makes Kafka Streams' result wrong or random."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from generate import Json, generate

from .races import flows, is_racy

# No input is further behind the first. A partition's time would jump from it past the retention,
# and Kafka Streams would lose final results.
MAX_BEHIND = 100


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    number: int
    steps: list[Json]
    inputs: list[list[Any]]
    # The first input of the second third, and of the last.
    switches: tuple[int, int]

    def topics(self, *ops: str) -> list[str]:
        return [step["topic"] for step in self.steps if step["op"] in ops]


def fresh(seed: int, family: str, killed: bool, release: str | None) -> Iterator[Case]:
    """The family's cases in order, without those whose tasks race."""
    for number in count():
        case = generate(seed, family, number)
        steps, inputs = case["steps"], case["inputs"]
        if is_racy(steps):
            continue
        switches = (len(inputs) // 3, 2 * len(inputs) // 3)
        # A kill comes in the middle of an input, so some steps restart before it and some after.
        middle = range(switches[0] + killed, switches[1])
        inputs = retimed(steps, inputs, {*switches, middle.start})
        spare_the_grace_buffer(steps, inputs, middle, restores=killed or release is not None)
        keep_rows_until(steps, inputs[: middle.stop])
        tick_per_task(steps)
        if release and release.startswith("3."):
            take_foreign_keys_from_values(steps)
        yield Case(case["name"], family, number, without_random_clocks(steps), inputs, switches)


def lateness(step: Json) -> int | None:
    """How far behind its clock a record must be for the step to treat it as late. None if it has no clock."""
    if "window" in step:
        return int(step["window"]["grace"])
    if step["op"] == "joinStream" and step["type"] != "inner":
        # Only the latest record makes it look for closed windows.
        return 0
    if "history" in step:
        # Restarted on its files, Java can miss a versioned store's earlier history. A processor looks `span` back.
        return -int(step.get("span", 0))
    if "retention" in step:
        return int(step["retention"] - step["span"])
    return step.get("grace", step.get("limit"))


def retimed(steps: list[Json], inputs: list[list[Any]], restarts: set[int]) -> list[list[Any]]:
    """Raises timestamps of 0, and those that are late only by a clock that Java forgets in a restart."""
    clocks = [limit for step in steps if (limit := lateness(step)) is not None]
    # One clocked step can hand another an earlier time than the input's.
    slack = None if not clocks else clocks[0] if len(clocks) == 1 else min(0, *clocks)
    # Java numbers a join's records from 1 again, and overwrites one with the same key and time.
    numbered = any(step["op"] == "joinStream" or "grace" in step for step in steps)
    versioned = any("history" in step for step in steps)
    floor, taken = max(1, inputs[0][3] - MAX_BEHIND), set[int]()
    result: list[list[Any]] = []
    for index, (topic, key, value, timestamp) in enumerate(inputs):
        if index in restarts:
            earlier = {it[3] for it in result}
            floor = floor if slack is None else max(floor, max(earlier) - slack + 1)
            taken = earlier if numbered else taken
        timestamp = max(timestamp, floor)
        # The generator's rule, which raising may have broken: no deletion at the time of a version.
        written = {it[3] for it in result if versioned and value is None and it[1] == key}
        while timestamp in taken or timestamp in written:
            timestamp += 1
        result.append([topic, key, value, timestamp])
    return result


def has_grace_buffer(steps: list[Json]) -> bool:
    return any(step["op"] == "joinTable" and "grace" in step for step in steps)


def spare_the_grace_buffer(steps: list[Json], inputs: list[list[Any]], middle: range, restores: bool) -> None:
    """Moves stream records to the table wherever Java's buffer for a join's grace would be wrong.

    Once Java has restored it from the changelog, it is useless. That is so in the last third, and in
    the middle one if Java `restores` for that. Restarted on its files, Java miscounts the waiting records,
    and is right only for the first release, so the middle's records all come at one time. Those that
    wait through the switch are no earlier than the table's rows, whose history Java could miss.
    """
    if not has_grace_buffer(steps):
        return
    stream, table = (next(step["topic"] for step in steps if step["op"] == op) for op in ("stream", "table"))
    latest = max(it[3] for it in inputs[: middle.stop])
    last_row = max((it[3] for it in inputs[: middle.start] if it[0] == table), default=0)
    for index, record in enumerate(inputs):
        if record[0] == stream and (index >= middle.stop or (restores and index < middle.start)):
            record[0] = table
        elif record[0] == stream and not restores:
            record[3] = latest if index in middle else max(record[3], last_row)


def keep_rows_until(steps: list[Json], inputs: list[list[Any]]) -> None:
    """Lets no row expire during these inputs if it could be read later, since a restarted Java finds it again."""
    elapsed = max(it[3] for it in inputs) - min(it[3] for it in inputs) + 1
    for step in steps:
        if step["op"] == "process" and "retention" in step:
            step["retention"] = max(step["retention"], elapsed + step["span"])
        elif "history" in step and has_grace_buffer(steps):
            step["history"] = max(step["history"], elapsed)


def tick_per_task(steps: list[Json]) -> None:
    """All tasks tick as they start, in any order, so each needs a key of its own for that."""
    for step in steps:
        if step["op"] == "process":
            step["perTask"] = True


def without_random_clocks(steps: list[Json]) -> list[Json]:
    """Filters null keys ahead of a left or outer join if they are repartitioned: they move a random task's clock."""
    found, result = flows(steps), []
    for step in steps:
        if step["op"] == "joinStream" and step["type"] != "inner":
            for side, parent in enumerate(step["in"]):
                flow = found[parent.split(".")[0]]
                if flow.rekeyed or flow.repartitioned:
                    step["in"][side] = f"{step['id']}keyed{side}"
                    result.append({"id": step["in"][side], "op": "filter", "in": [parent], "test": "hasKey"})
        result.append(step)
    return result


def take_foreign_keys_from_values(steps: list[Json]) -> None:
    """Before 4.0, Kafka Streams does not show a foreign key's extractor the row's key."""
    for step in steps:
        if step["op"] == "joinForeignKey" and step["key"] == "key":
            step["key"] = "prefix"
