"""Which topologies have one right result on several partitions.

One input can set several tasks to work: its records go to several partitions of a repartition topic,
or a foreign key's row answers many. If what those tasks write meets again, under one key or in one
task, its order is a matter of timing, and two runs of Kafka Streams differ.
"""

from dataclasses import dataclass, replace

from generate import Json

FOLDS = ("count", "reduce", "aggregate")


@dataclass(frozen=True)
class Flow:
    """What one input can cause at a step."""

    many_records: bool = False
    many_keys: bool = False
    many_tasks: bool = False
    rekeyed: bool = False
    repartitioned: bool = False
    racy: bool = False

    def keyed_by(self, mapper: str) -> "Flow":
        if mapper == "key":
            return replace(self, rekeyed=True)
        many_keys = self.many_records and mapper != "const"
        return replace(self, many_keys=many_keys, rekeyed=True, racy=self.racy or self.many_tasks)

    def placed(self) -> "Flow":
        """After the repartition topic that a stateful step would put in."""
        if not self.rekeyed:
            return self
        racy = self.racy or self.many_tasks
        return replace(self, many_tasks=self.many_keys, rekeyed=False, repartitioned=True, racy=racy)

    def burst(self, of_keys: bool) -> "Flow":
        return replace(self, many_records=True, many_keys=self.many_keys or of_keys)


def either(flows: list[Flow]) -> Flow:
    return Flow(*map(any, zip(*(vars(flow).values() for flow in flows))))


def after(step: Json, inputs: list[Flow], is_windowed: bool) -> Flow:
    flow, placed = either(inputs), either([it.placed() for it in inputs])
    match step["op"]:
        case "map" | "selectKey":
            return flow.keyed_by(step["key"])
        case "flatMap":
            return flow.burst(False).keyed_by("value")
        case "flatMapValues" | "merge":
            return flow.burst(False)
        case "repartition":
            # Null keys go to any partition.
            return replace(flow, rekeyed=True, many_keys=flow.many_records).placed()
        case "toStream" if is_windowed:
            return replace(flow.burst(True), rekeyed=True)
        case op if op in FOLDS and "value" in step:
            return flow.burst(False).keyed_by(step["key"]).placed()
        case op if op in FOLDS and "key" in step:
            return flow.keyed_by(step["key"]).placed()
        case "count" | "reduce" | "aggregate" | "cogroup" | "toTable":
            return placed
        case "suppress":
            return flow.burst(True)
        case "process":
            # Every task ticks as it starts.
            return replace(flow.burst(True), many_tasks=True, rekeyed=True)
        case "joinStream":
            return placed.burst(step["type"] != "inner")
        case "joinTable":
            return placed.burst(True) if "grace" in step else placed
        case "joinForeignKey":
            return replace(flow.burst(True), many_tasks=True, racy=flow.racy or flow.many_tasks)
        case _:
            return flow


def flows(steps: list[Json]) -> dict[str, Flow]:
    """By step id."""
    found: dict[str, Flow] = {}
    windowed: set[str] = set()
    for step in steps:
        parents = [parent.split(".")[0] for parent in step.get("in", [])]
        is_windowed = not windowed.isdisjoint(parents)
        found[step["id"]] = after(step, [found[parent] for parent in parents], is_windowed)
        if "window" in step or (is_windowed and step["op"] == "suppress"):
            windowed.add(step["id"])
    return found


def is_racy(steps: list[Json]) -> bool:
    return any(flow.racy for flow in flows(steps).values())
