"""A `run` of many applications, in Java or in Rust."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from generate import Json

from .application import Application
from .broker import Failure

PATIENCE = 300


class Process:
    def __init__(self, name: str, child: "subprocess.Popen[bytes]", applications: list[Application]) -> None:
        self.name, self.child, self.applications = name, child, applications
        self.statuses: dict[str, Json] = {it.id: {} for it in applications}
        self.listener = Thread(target=self.listen, daemon=True)
        self.listener.start()

    def listen(self) -> None:
        applications = {it.id: it for it in self.applications}
        for line in self.child.stdout or []:
            status = json.loads(line)
            self.statuses[status["application"]] = status
            if "error" in status:
                applications[status["application"]].fail(f"{self.name} failed: {status['error']}")
        if self.child.wait() and not any("error" in status for status in self.statuses.values()):
            self.ended(f"{self.name} ended with status {self.child.returncode}")

    def ended(self, problem: str) -> None:
        for application in self.applications:
            application.fail(problem)

    def is_ready(self, application: Application) -> bool:
        """Whether it is running, and its global tables are current."""
        return self.statuses[application.id].get("globals") == application.global_rows()

    def is_frozen(self, application: Application) -> bool:
        return "frozen" in self.statuses[application.id]

    def close(self) -> None:
        self.child.terminate()
        self.listener.join(PATIENCE)
        if self.listener.is_alive():
            raise Failure(f"{self.name} did not end within {PATIENCE} s of SIGTERM")

    def kill(self) -> None:
        self.applications = []
        self.child.kill()
        self.child.wait()


@contextmanager
def started(name: str, command: list[str], applications: list[Application], log: Path) -> Iterator[Process]:
    with log.open("ab") as errors:
        process = Process(name, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors), applications)
    try:
        yield process
    finally:
        process.kill()
