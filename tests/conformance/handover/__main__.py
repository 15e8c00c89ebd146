"""Hands fresh cases from Kafka Streams to Millbeck and back, and compares with Kafka Streams alone."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

from generate import FAMILIES

from . import evidence
from .broker import Broker, Failure
from .cases import Case, fresh
from .wave import Programs, Result, Wave

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
# These runs are too short for the optimizing compiler to pay.
JVM = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/handover", description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=positive, default=10, help="cases per family (default 10)")
    parser.add_argument("--family", action="append", choices=FAMILIES, metavar="NAME", help="default: all")
    parser.add_argument("--name", action="append", help="run only the cases with these names")
    parser.add_argument("--kill", action="store_true", help="end the first Java with SIGKILL, in mid-input")
    parser.add_argument("--kafka", metavar="VERSION", help="the release of the broker and of the Java to replace")
    parser.add_argument("--at-once", type=positive, default=33, metavar="N", help="cases at a time (default 33)")
    parser.add_argument("--program", help="a built millbeck-conformance (default: build it)")
    return parser.parse_args()


def release(version: str | None) -> dict[str, str]:
    """The environment in which the scripts take that release of Kafka, or else the project's own."""
    return {**os.environ, "MILLBECK_KAFKA_VERSION": version or ""}


def jars(version: str | None) -> str:
    return subprocess.check_output([ROOT / "scripts/kafka/classpath"], env=release(version), text=True).strip()


def programs(args: argparse.Namespace, classes: Path) -> Programs:
    sources = [HERE.parent / "Oracle.java", *HERE.glob("*.java")]
    options = [*(f"-J{option}" for option in JVM), "-proc:none", "-cp", jars(None), "-d", str(classes)]
    subprocess.run(["javac", *options, *map(str, sources)], check=True)
    if not args.program:
        build = ["cargo", "build", "--quiet", "--workspace", "--all-features", "--bin", "millbeck-conformance"]
        subprocess.run(build, cwd=ROOT, check=True)
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/millbeck-conformance"
    # RocksDB unpacks its library into the temporary directory, and a killed JVM leaves it there.
    java = ["java", *JVM, f"-Djava.io.tmpdir={classes}", "-cp"]
    ours, users = ([*java, f"{classes}:{jars(version)}"] for version in (None, args.kafka))
    return Programs(ours, users, [args.program or str(built)])


def chosen(args: argparse.Namespace) -> list[Case]:
    families = dict.fromkeys(args.family or FAMILIES)
    drawn = [list(islice(fresh(args.seed, family, args.kill, args.kafka), args.count)) for family in families]
    if racy := sum(cases[-1].number + 1 - len(cases) for cases in drawn):
        print(f"Drew {racy} more in place of topologies whose tasks race on several partitions.")
    return [case for cases in drawn for case in cases if not args.name or case.name in args.name]


def report(results: list[Result], killed: bool) -> None:
    kinds = [evidence.OPEN_WINDOWS, evidence.SUPPRESSED, evidence.UNMATCHED]
    kinds += [evidence.OPEN_TRANSACTION, evidence.UNREAD] if killed else []
    columns = ["cases", "agree", "records", *kinds]
    print(f"{'family':<18}", *columns, sep="  ")
    for family in [*dict.fromkeys(it.case.family for it in results), "all"]:
        some = [it for it in results if family in (it.case.family, "all")]
        counts = [len(some), sum(not it.problem for it in some), sum(it.records for it in some)]
        counts += [sum(kind in it.held for it in some) for kind in kinds]
        print(f"{family:<18}", *(f"{count:>{len(column)}}" for count, column in zip(counts, columns)), sep="  ")


def hand_over(args: argparse.Namespace, cases: list[Case], address: str, folder: Path) -> list[Result]:
    commands, began = programs(args, folder / "classes"), time.monotonic()
    prefix, results = f"h{time.time_ns() // 1_000_000}", list[Result]()
    with closing(Broker(commands.java, address)) as broker:
        for first in range(0, len(cases), args.at_once):
            for result in Wave(cases[first : first + args.at_once], prefix, broker, commands, folder).run(args.kill):
                results.append(result)
                if result.problem:
                    print(f"{result.case.name}: {result.problem}")
            print(f"Ran {len(results)} of {len(cases)} in {time.monotonic() - began:.0f} s", flush=True)
    return results


def main() -> int:
    args = arguments()
    if not (address := os.environ.get("MILLBECK_TEST_BROKER")):
        with_broker = str(ROOT / "scripts/kafka/with-broker")
        os.execve(with_broker, [with_broker, str(ROOT / "scripts/handover"), *sys.argv[1:]], release(args.kafka))
    if not (cases := chosen(args)):
        sys.exit("No case has such a name.")
    # So that the programs that it started end with it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    folder = Path(tempfile.mkdtemp(prefix="handover-"))
    try:
        results = hand_over(args, cases, address, folder)
    except (Failure, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"The handover stopped: {failure}. Its logs are in {folder}")
    report(results, args.kill)
    agreed = sum(not it.problem for it in results)
    print(f"{agreed} of {len(results)} cases agree")
    if agreed < len(results):
        sys.exit(f"The cases, logs and state are in {folder}")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
