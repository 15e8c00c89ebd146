"""Takes some cases through their three thirds together, each as a reference and as a subject."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from . import evidence
from .application import Application
from .broker import Broker, Partition, partitions
from .cases import Case
from .process import PATIENCE, Process, started

POLL_INTERVAL = 0.1
# After this long, a partition that still lags is read, to see whether only aborted records are left.
SUSPICION = 2


@dataclass(frozen=True)
class Programs:
    """Commands. `java` is the release that Millbeck follows, and `users_java` the one that it replaces."""

    java: list[str]
    users_java: list[str]
    millbeck: list[str]


@dataclass(frozen=True)
class Result:
    case: Case
    problem: str | None
    held: set[str]
    records: int


def sound(applications: Iterable[Application]) -> list[Application]:
    return [it for it in applications if not it.problem]


def wait(applications: list[Application], what: str, done: Callable[[list[Application]], list[Application]]) -> None:
    """Asks `done` about those that are left, until none is. One that takes too long has failed."""
    deadline = time.monotonic() + PATIENCE
    while waiting := sound(applications):
        finished = done(waiting)
        applications = [it for it in waiting if it not in finished]
        if time.monotonic() > deadline:
            for application in applications:
                application.fail(f"it did not {what} within {PATIENCE} s, after {application.fed} inputs")
        elif applications:
            time.sleep(POLL_INTERVAL)


class Wave:
    def __init__(self, cases: list[Case], prefix: str, broker: Broker, programs: Programs, folder: Path) -> None:
        self.broker, self.programs, self.folder = broker, programs, folder
        self.references = [Application(it, f"{prefix}-{it.name}-reference", folder) for it in cases]
        self.subjects = [Application(it, f"{prefix}-{it.name}-subject", folder) for it in cases]
        self.all = self.references + self.subjects
        # Ranges of offsets that hold no committed record.
        self.gaps: set[tuple[Partition, int, int]] = set()

    def run(self, kill: bool) -> list[Result]:
        self.broker.create(topic for it in self.all for topic in it.topics("stream", "table", "globalTable", "to"))
        self.first_third(kill)
        self.second_third()
        self.last_third()
        outputs = evidence.by_topic(self.broker.read_all(topic for it in self.all for topic in it.topics("to")))
        results = []
        for reference, subject in zip(self.references, self.subjects):
            problem = reference.problem and f"the reference: {reference.problem}"
            problem = problem or subject.problem or evidence.difference(reference, subject, outputs)
            records = sum(len(outputs.get(topic, [])) for topic in reference.topics("to"))
            results.append(Result(subject.case, problem, subject.held, records))
        return results

    def first_third(self, kill: bool) -> None:
        main = "Freezing" if kill else "Oracle"
        with self.start("the first Java", [*self.programs.users_java, main], self.all) as java:
            self.feed(java, lambda case: case.switches[0])
            if kill:
                self.kill(java)
            else:
                self.close(java)
        self.note_what_is_held()

    def second_third(self) -> None:
        files = {it: it.java_files() for it in self.subjects}
        # An older release cannot open the files of a later one.
        state = "state" if self.programs.java == self.programs.users_java else "later-state"
        # One after the other: a JVM that starts beside a thousand threads gets little of the machine.
        with self.start("the second Java", [*self.programs.java, "Oracle"], self.references, state) as java:
            self.feed(java, lambda case: case.switches[1])
            self.close(java)
        with self.start("Millbeck", self.programs.millbeck, self.subjects) as millbeck:
            self.feed(millbeck, lambda case: case.switches[1])
            millbeck.close()
        for subject in self.subjects:
            if subject.java_files() != files[subject]:
                subject.fail("Millbeck changed Java's files in the state directory")
        self.note_what_is_held()

    def last_third(self) -> None:
        with self.start("the last Java", [*self.programs.users_java, "Oracle"], self.all) as java:
            self.feed(java, lambda case: len(case.inputs))
            java.close()
        wait(self.all, "end its transactions", lambda some: self.settled(some, lambda it: it.topics("to")))

    def start(
        self, name: str, program: list[str], applications: list[Application], state: str = "state"
    ) -> AbstractContextManager[Process]:
        arguments = [word for it in sound(applications) for word in it.arguments(self.broker.address, state)]
        log = self.folder / f"{name.replace(' ', '-').lower()}.log"
        return started(name, [*program, "run", *arguments], sound(applications), log)

    def close(self, java: Process) -> None:
        java.close()
        # Java stays in its group until its session times out.
        self.broker.evict(it.id for it in sound(java.applications))

    def feed(self, process: Process, end: Callable[[Case], int]) -> None:
        """Gives each application its inputs up to `end`, and each input only when the last has had all its effects."""
        wait(process.applications, "start", lambda some: [it for it in some if process.is_ready(it)])
        topics = [topic for topic in self.broker.topics() if not topic.endswith("-millbeck-control")]
        for application in process.applications:
            application.internal = [topic for topic in topics if topic.startswith(f"{application.id}-")]
        busy = sound(process.applications)
        while busy:
            patient_until = time.monotonic() + SUSPICION

            def drained(some: list[Application], patient_until: float = patient_until) -> list[Application]:
                lagging = self.lagging(some, look_closely=time.monotonic() > patient_until)
                return [it for it in some if process.is_ready(it) and lagging.isdisjoint(it.sources())]

            wait(busy, "drain", drained)
            busy = [it for it in sound(busy) if it.fed < end(it.case)]
            self.broker.produce([it.next_input() for it in busy])

    def lagging(self, applications: list[Application], look_closely: bool) -> set[str]:
        """The topics in which records wait for these applications."""
        # Offsets before ends: whatever committed input has caused is within the ends.
        committed = self.broker.committed(it.id for it in applications)
        ends = self.broker.ends(partitions(topic for it in applications for topic in it.sources()))
        behind = {(at, committed.get(at, 0), end) for at, end in ends.items() if committed.get(at, 0) < end}
        behind -= self.gaps
        if look_closely and behind:
            stable = self.broker.stable_ends([at for at, _, _ in behind])
            decided = {(at, start, end) for at, start, end in behind if stable[at] >= end}
            unread = {(it.topic, it.partition) for it in self.broker.read({at: start for at, start, _ in decided})}
            self.gaps |= {gap for gap in decided if gap[0] not in unread}
        return {topic for (topic, _), _, _ in behind - self.gaps}

    def settled(self, some: list[Application], topics: Callable[[Application], list[str]]) -> list[Application]:
        """Those with no open transaction in their `topics`."""
        places = partitions(topic for it in some for topic in topics(it))
        ends, stable = self.broker.ends(places), self.broker.stable_ends(places)
        return [it for it in some if all(stable[at] >= ends[at] for at in partitions(topics(it)))]

    def kill(self, java: Process) -> None:
        """Kills Java in the middle of one more input: with its transaction open, or its repartition records unread."""

        def header(it: Application) -> str:
            # A restarted Java's first tick would race with the input that it takes up again.
            ticks = any(step["op"] == "process" for step in it.case.steps)
            commits = ticks or (it.repartition_topics() and it.case.number % 3 != 0)
            return "freeze-after-commit" if commits else "freeze-before-commit"

        # A global table's input is never committed.
        busy = [it for it in sound(self.all) if it.case.inputs[it.fed][0] not in it.case.topics("globalTable")]
        self.broker.produce([it.next_input(header(it)) for it in busy])
        wait(busy, "freeze", lambda some: [it for it in some if java.is_frozen(it)])
        java.kill()

        subjects = [it for it in self.subjects if it in busy]
        settled = self.settled(subjects, lambda it: it.internal + it.topics("to"))
        committed = self.broker.committed(it.id for it in subjects)
        places = partitions(topic for it in subjects for topic in it.repartition_topics())
        unread = {it.topic for it in self.broker.read({at: committed.get(at, 0) for at in places})}
        for subject in subjects:
            if subject not in settled and header(subject) == "freeze-before-commit":
                subject.held.add(evidence.OPEN_TRANSACTION)
            if not unread.isdisjoint(subject.repartition_topics()):
                subject.held.add(evidence.UNREAD)

    def note_what_is_held(self) -> None:
        changelogs = [topic for it in self.subjects for topic in it.internal if topic.endswith("-changelog")]
        records = evidence.by_topic(self.broker.read_all(changelogs))
        for subject in self.subjects:
            subject.held |= evidence.held(subject, records)
