"""How many JSON Schemas are accepted, and whether random answers under them are valid.

FILE has a line {"source": ..., "schema": ...} for each. No model is needed: answers are drawn byte
by byte from each strict grammar, and the jsonschema package judges them by the original schema.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, validators
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from harness import report
from tartlet import TartletError
from tartlet.text.grammar import from_schema

BYTES = LLTokenizer("byte")
MOST_BYTES = 4000
CLOSERS = b'"]},'


def random_answers(grammar: str, count: int) -> Iterator[str]:
    """Those that finish, of `count` that are the same on every run."""
    start = LLMatcher(BYTES, grammar, log_level=0)
    for seed in range(count):
        if (answer := _draw(start.deep_copy(), random.Random(seed))) is not None:
            yield answer


def _draw(matcher: LLMatcher, rng: random.Random) -> str | None:
    answer = bytearray()
    eagerness = rng.choice([0.1, 0.3, 0.6])
    while len(answer) < MOST_BYTES and not matcher.is_error():
        mask = matcher.compute_logit_bias()
        allowed = [byte for byte in range(255) if mask[byte]]  # 255 begins a special token.
        closes = rng.random() < eagerness + len(answer) / 1000
        if matcher.is_accepting() and (closes or not allowed):
            return answer.decode()
        if not allowed:
            break
        closers = [byte for byte in CLOSERS if mask[byte]] if closes else []
        printable = [byte for byte in allowed if 32 <= byte < 127] if rng.random() < 0.95 else []
        byte = rng.choice(closers or printable or allowed)
        matcher.consume_token(byte)
        answer.append(byte)
    return None


def judge(schema: dict[str, Any]) -> Any:
    """With a registry that retrieves nothing."""
    return validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def measure(cases: list[dict[str, Any]], strict: bool, answers: int) -> dict[str, object]:
    accepted = 0
    finished = 0
    valid = 0
    milliseconds = []
    what = "strict" if strict else "not strict"
    for case in cases:
        started = time.perf_counter()
        try:
            grammar = from_schema(json.dumps(case["schema"] | {"x-strict": strict}))
        except TartletError as error:
            print(f"{what}, {case['source']}: {error.message}", file=sys.stderr)
            continue
        milliseconds.append(1000 * (time.perf_counter() - started))
        accepted += 1
        validator = judge(case["schema"])
        for answer in random_answers(grammar, answers):
            finished += 1
            if error := next(validator.iter_errors(json.loads(answer)), None):
                print(f"invalid, {case['source']}: {error.message[:200]}", file=sys.stderr)
            else:
                valid += 1
    row: dict[str, object] = {"what": what, "schemas": len(cases), "accepted": accepted}
    row["median ms"] = statistics.median(milliseconds or [0.0])
    if answers:
        row |= {"answers": accepted * answers, "finished": finished, "valid": valid}
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--answers", type=int, default=20, help="for each strict grammar")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    lines = options.file.read_text("utf-8-sig").split("\n")
    cases = [json.loads(line) for line in lines if line.strip()]
    report([measure(cases, False, 0), measure(cases, True, options.answers)], options.json)
