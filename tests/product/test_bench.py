"""The tools that measure work. Nothing here is timed."""

import asyncio
import json
import os
from argparse import Namespace

import pytest

import on_gpu
from stack import ROOT, cli
from tartlet.cli import bench


def test_bench_reports_each_level_and_the_long_prompt(client):
    sizes = "--prompt-tokens", 8, "--max-tokens", 5, "--long-prompt", 400
    before = client.status()["models"][0]["computed_tokens"]
    done = cli("bench", "--server", client.url, "--concurrency", "1,3", *sizes, "--json")
    # A warm-up, two rounds at each level and the long prompt. No cache has helped.
    least = (8 + 1) + 2 * (1 + 3) * (8 + 4) + 400
    assert client.status()["models"][0]["computed_tokens"] - before >= least
    rows = json.loads(done.stdout)["rows"]
    assert [(row["concurrency"], row["long_prompt"]) for row in rows] == [(1, 0), (3, 0), (3, 400)]
    for row in rows:
        assert 0 < row["per_token_ms"]["median"] <= row["per_token_ms"]["p99"]
        assert 0 < row["first_token_ms"]["median"] <= row["first_token_ms"]["p99"]


def test_bench_computes_its_figures_from_the_times_of_the_tokens():
    class Timed(bench._Load):
        async def _request(self, prompt, count):
            return next(times)

    times = iter([[0, 0.1, 0.1, 0.16], [1, 1.3, 1.34, 2]])
    options = Namespace(prompt_tokens=1, max_tokens=3, rounds=2, server=None)
    row = asyncio.run(Timed(None, "", options)._level(1))
    assert row["tokens_per_second"] == 6 / 2
    assert (row["first_token_ms"]["p99"], row["per_token_ms"]["p99"]) == pytest.approx((300, 660))
    assert row["per_token_ms"]["median"] == pytest.approx(30), "two tokens share one wait"


def test_bench_leaves_out_a_long_prompt_that_the_model_cannot_take(client):
    done = cli("bench", "--server", client.url, "--concurrency", "2", "--max-tokens", 3)
    assert done.returncode == 0 and "--long-prompt" in done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["STREAMS", "2"]


@pytest.mark.parametrize("levels", ["0", "1,,2", "many"])
def test_bench_refuses_wrong_levels(levels):
    done = cli("bench", "--concurrency", levels)
    assert done.returncode == 2 and "--concurrency" in done.stderr


def test_the_gpu_benchmark_runs_and_passes_its_checks_on_a_tiny_shape(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import gpu
    import host
    import random_model

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    shape = random_model.QWEN3_06B | sizes | {"vocab_size": 20000, "initializer_range": 0.2}
    table = gpu.Table(shape, tmp_path, "cpu", repeats=1, steps=4)
    with table.serving():
        rows = [*table.decode(2, 32, floor=1, transformers=1), table.picked(2, 32)]
        rows += table.prefill(40), table.hooked(2, 32)
    rows += table.replays([2], 32, target=1)
    table.check()
    assert len(rows) == 6 and all(row["tartlet"] > 0 for row in rows)
    assert host.host_ms(3, 20) > 0


def test_a_stage_of_the_gpu_run_reports_its_outcome_and_ends_at_the_deadline(capfd):
    def stage(code, seconds=60):
        return on_gpu.run_stage(["-c", code], dict(os.environ), seconds)

    assert stage("print('as it goes')") == "passed" and stage("exit(3)") == "FAILED"
    assert stage("import time; time.sleep(60)", seconds=0.5) == "OUT OF TIME"
    assert "as it goes" in capfd.readouterr().out
