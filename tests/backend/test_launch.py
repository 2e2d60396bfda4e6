"""The real engine at real models' shapes, through Triton's real launch path on a stand-in GPU."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from devices import needs_triton
from stack import ROOT, TESTS

pytestmark = needs_triton


def launch(*words, **env):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | env
    command = [sys.executable, "-m", "stand_in.launch", *map(str, words)]
    return subprocess.run(command, cwd=TESTS, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    "case",
    [
        "90 Qwen3-0.6B auto",
        "90 Llama-3-8B auto quantized",
        "86 Falcon3-7B auto",  # Heads of 256, in the least shared memory.
        "86 SmolLM2-360M auto quantized eager",
        "80 Llama-3-8B auto",
        "80 Qwen2.5-7B float32",
        "75 Mistral-7B auto",
        "90 Qwen3-30B-A3B auto",
        "80 Qwen3-30B-A3B auto quantized eager",
        "86 gpt-oss-20b auto quantized",
        "80 Gemma-4-31B auto",
        "90 Qwen3.5-0.8B auto quantized",
        "86 Granite-4.0-H-1B auto eager",
        "86 LFM2-350M auto eager",
    ],
)
def test_a_model_loads_and_serves_with_no_spill_late_compilation_or_wait(case):
    done = launch(*case.split())
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    names = {
        "add_and_norm",
        "apply_rope_and_store",
        "attend",
        "merge",
        "activate_and_mul",
        "_sample",
        "_row_logprobs",
        "_row_std",
        "_row_settle",
    }
    if "A3B" in case or "oss" in case:
        names |= {"_choose", "_group", "_grouped_product", "_combine"}
    if "quantized" in case:
        names |= {"_quantized_row", "_quantized_product", "_add_splits", "_widen"}
        by_row = [k["takes"] for k in report["served_with"] if k["name"] == "_quantized_row"]
        assert {"experts" in takes for takes in by_row} == {False, "_choose" in names}
    if "Gemma" in case:
        names.add("norm_in_place")
    if "Qwen3.5" in case or "Granite" in case:
        names |= {"_convolve", "_step", "_relate_rows", "_scan_pieces", "gated_norm"}
    if "Qwen3.5" in case:
        names.add("gate")
    if "LFM2" in case:
        names.add("_convolve")
    if "eager" not in case:
        names |= {"_shrink", "_expand", "_steer"}
        whole, in_pieces = report["mixed"]
        assert whole == [[1, 1]] * 4, "special rows keep the graph and the overlap"
        assert in_pieces == [[4, 1]] * 4, "the inputs, two layers and the norm"
    assert report["kernels"] == "triton" and {k["name"] for k in report["served_with"]} == names
    assert [kernel for kernel in report["served_with"] if kernel["spills"] > 8] == []
    assert report["compiled_late"] == report["waits"] == []
    assert bool(report["replays"]) == ("eager" not in case)


def test_it_fails_when_a_parameter_has_a_name_of_the_launchers_own(tmp_path):
    copy = shutil.copytree(ROOT / "backend/tartlet_backend", tmp_path / "tartlet_backend")
    sampler = copy / "kernels/gpu/sampler.py"
    sampler.write_text(
        sampler.read_text()
        .replace(" settings", " options")
        .replace("(settings", "(options")
        .replace('"settings"', '"options"')
    )
    done = launch(90, "Qwen3-0.6B", "auto", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1 and "duplicate argument 'options'" in done.stderr
