"""Runs the rows that have no result yet, and shows how far it is."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterator

from tqdm import tqdm

from tartlet.errors import TartletError
from tartlet.events import NO_USAGE
from tartlet.mapping.arguments import Arguments
from tartlet.mapping.results import Results
from tartlet.mapping.runs import Runner, failure
from tartlet.mapping.sweep import Point, identity, in_words
from tartlet.mapping.tables import Row

SHOWN_FAILURES = 10


class Job:
    def __init__(self, arguments: Arguments, results: Results, runs: Runner) -> None:
        self._table = arguments.table
        self._total = len(arguments.table.rows) * len(arguments.points)
        self._unit = "run" if arguments.points[0] else "row"
        self._arguments = arguments
        self._results = results
        self._runs = runs
        self._before = len(results.failed)
        self._failed_before = sum(results.failed.values())
        self._failures = 0
        self._usage = Counter(NO_USAGE)

    @property
    def has_failures(self) -> bool:
        return any(self._results.failed.values())

    async def run(self, concurrency: int) -> None:
        waiting = self._waiting()
        with tqdm(
            total=self._total,
            initial=self._before,
            unit=self._unit,
            mininterval=0.1 if sys.stderr.isatty() else 30,
            miniters=1,
            smoothing=0,  # Rows that share a batch end in bursts.
            dynamic_ncols=True,
        ) as self._bar:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(concurrency):
                        group.create_task(self._work(waiting))
            except* TartletError as errors:
                raise errors.exceptions[0] from None

    def summary(self) -> str:
        done = self._results.failed
        total = self._total
        failed = self._failed_before + self._failures
        text = f"{self._results.path}: {len(done):,} of {total:,} {self._unit}s, {failed:,} failed"
        if self._before:
            text += f", {self._before:,} from before"
        computed = self._usage["computed_tokens"]
        generated = self._usage["generated_tokens"]
        text += f". Computed {computed:,} tokens and generated {generated:,}."
        if len(done) < total:
            return f"{text} The same command goes on from here."
        return f"{text} --retry runs the failed rows again." if failed else text

    def _waiting(self) -> Iterator[tuple[int, Row, Point]]:
        """A row's runs are neighbours, so that the prefix cache still has its prompt."""
        points = {identity(point): point for point in self._arguments.points}
        for number, row in enumerate(self._table.rows, 1):
            for key, point in points.items():
                if (number, key) not in self._results.failed:
                    yield number, row, point

    async def _work(self, waiting: Iterator[tuple[int, Row, Point]]) -> None:
        for number, row, point in waiting:
            await self._run_row(number, row, point)

    async def _run_row(self, number: int, row: Row, point: Point) -> None:
        name = f"row {number}{in_words(point)}"

        def log(text: str) -> None:
            for line in text.splitlines():
                self._bar.write(f"{name}: {line}", sys.stderr)

        files = self._arguments.files_of(row, point)
        try:
            args = self._arguments.of(row, point)
        except TartletError as error:
            outcome = failure(error)
        else:
            outcome = await self._runs.outcome(args, log)
        where = f"{self._table.name}, line {row.line}: "
        message = where + outcome.get("error", {}).get("message", "")
        if outcome.get("error", {}).get("kind") == "bad-arguments":
            outcome["error"]["message"] = message
        self._results.add(number, row, point, files, outcome)
        self._usage.update(outcome["usage"])
        if "error" in outcome:
            self._failures += 1
            self._bar.set_postfix(failed=self._failed_before + self._failures, refresh=False)
            if self._failures <= SHOWN_FAILURES:
                self._bar.write(f"{name} failed: {message.splitlines()[0]}", sys.stderr)
        self._bar.update()
