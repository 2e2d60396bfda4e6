"""The docs' examples run, and their tables are complete."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest

from stack import ROOT, TESTS
from tartlet.cli import make_parser
from tartlet.cli.new import TEMPLATE
from tartlet.config import SETTINGS, flag, load_settings

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# Commands that need another machine, a download or minutes, with the test that does the same.
ELSEWHERE = {
    "tartlet run --model openai-community/gpt2": "test_gpt2_completes_as_in_transformers",
    "tartlet run .*--quantize": "test_quantize_reaches_the_backend",
    r"make |source |(\S+/)?pip install ": "test_an_installed_copy_runs_the_library",
    "tartlet serve .*--(replicas|ray-address)": (
        "test_one_address_reaches_and_shows_the_runs_of_all_replicas"
    ),
    "serve deploy ": "test_the_shipped_config_scales_down_and_the_old_replicas_drain_first",
    "tartlet backend |tartlet serve .*--backend|export TARTLET_BACKEND": (
        "test_a_backend_elsewhere_gives_the_tokens_of_a_local_one"
    ),
    "tartlet serve|export TARTLET_SERVER": "test_the_life_of_an_upload_and_a_run",
    "jq ": "test_the_docs_command_finds_the_failed_runs_in_the_log",
    r"cd |npm |tartlet build|tartlet run \. ": "test_the_template_answers_as_pythons_does",
    "tartlet run .* speculative": "test_speculative_greedy_output_is_the_targets",
    "python examples/accuracy.py": "test_the_example_plots_three_techniques",
    "python examples/train_grpo.py": "test_the_example_trains_with_the_trainers_log_probabilities",
    "tartlet adapters upload": "test_the_command_line_uploads_lists_and_removes",
    "tartlet check": "test_it_passes_with_random_weights_and_no_network",
    "python tests/on_gpu.py": (
        "test_a_stage_of_the_gpu_run_reports_its_outcome_and_ends_at_the_deadline"
    ),
    "python tests/surface.py": "test_nothing_has_left_the_public_surface",
    "lm_eval ": "test_the_requests_of_lm_evaluation_harness_get_the_likelihoods_of_transformers",
}


def blocks(page, language):
    return re.findall(rf'```{language}(?: title="(.*?)")?\n(.*?)```', page.read_text(), re.S)


def each(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES[2:]
        for number, (_, code) in enumerate(blocks(page, language))
    ]


@pytest.mark.parametrize("code", each("python"))
def test_an_example_in_python_runs(code, smol, tmp_path):
    (path := tmp_path / "example.py").write_text(code)
    if "async def main" in code:
        run = smol.client.launch(path, prompt="The sky is blue because")
        assert list(run) or run.result()
    else:
        assert subprocess.run([sys.executable, path], capture_output=True, check=True).stdout


@pytest.mark.parametrize("text", each("toml"))
def test_an_example_of_a_config_loads(text, tmp_path):
    (tmp_path / "config.toml").write_text(text)
    settings, usual = load_settings({}, tmp_path / "config.toml"), load_settings({})
    assert [key for key in tomllib.loads(text) if getattr(settings, key) != getattr(usual, key)]


def check_what_it_names(words):
    """For a command that can't run here: its flags, targets and scripts exist."""
    if words[0] == "tartlet":
        make_parser().parse_args(words[1:])
    elif words[0] == "make":
        makefile = (ROOT / "Makefile").read_text()
        assert all(f"\n{target}:" in makefile for target in words[1:] if "=" not in target)
    elif words[0] in ("python", "serve"):
        assert (ROOT / words[1 + (words[0] == "serve")]).exists()


def test_each_command_that_is_left_out_is_in_the_docs_and_has_its_test():
    sources = "".join(path.read_text() for path in TESTS.glob("[!n]*/test_*.py"))
    script = "".join(text for page in PAGES for _, text in blocks(page, "sh"))
    for start, test in ELSEWHERE.items():
        assert re.search(f"^({start})", script.replace("\\\n", ""), re.M), start
        assert f"\ndef {test}(" in sources


def run_commands(page, client, model, folder):
    """Gives what each has printed. The daemon and the model are the tests'."""
    (folder / "examples").symlink_to(ROOT / "examples")
    httpx.delete(f"{client.url}/v1/snapshots/handbook", trust_env=False)  # Another model's.
    for name, text in blocks(page, r"\w+"):
        if name:
            (folder / name).write_text(text)
    script, printed = "".join(text for _, text in blocks(page, "sh")).replace("\\\n", ""), {}
    for line in filter(None, script.splitlines()):
        words = shlex.split(line.partition(" 2>")[0], comments=True)
        if any(re.match(start, line) for start in ELSEWHERE):
            check_what_it_names(words)
            continue
        env = os.environ | {"TARTLET_MODEL": str(model), "TARTLET_DTYPE": "float32"}
        env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "NO_PROXY": "*"}
        if "--native" in words or "keys" in words:
            env["TARTLET_DATA_DIR"] = str(folder / "data")
        else:
            env["TARTLET_SERVER"] = client.url
        command = line.replace("localhost:8642", client.url).replace(
            "SmolLM2-360M-Instruct", model.name
        )
        command = command.replace("curl ", "curl --fail ")
        typed = "continue\nquit\n" if "pdb" in words else ""
        options = {"cwd": folder, "env": env, "input": typed, "capture_output": True, "text": True}
        done = subprocess.run(command, shell=True, errors="replace", **options)
        assert done.returncode == 0 and "Exit status: 1" not in done.stdout, (
            f"{line}\n{done.stderr}"
        )
        printed[line] = done.stdout + (done.stderr if "pdb" in words else "")
    return printed


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "sh") and p.stem != "tutorial"], ids=lambda p: p.stem
)
def test_the_commands_of_a_page_work(page, client, llama, tmp_path):
    run_commands(page, client, llama, tmp_path)


def test_the_tutorial_takes_one_file_through_all_four_steps(client, llama, tmp_path):
    printed = run_commands(page := ROOT / "docs/tutorial.md", client, llama, tmp_path)
    debugged, traced, chat, run = (
        next(text for line, text in printed.items() if word in line)
        for word in ("pdb", "--trace", "chat/completions", "v1/runs")
    )
    answer = json.loads(run)["result"]
    rows = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert answer == next(row["result"] for row in rows if row["row"] == 1)
    assert answer.strip() == json.loads(chat)["choices"][0]["message"]["content"].strip()
    assert answer.split() == traced.split() and "twice.py(9)main()" in debugged
    assert answer.split()[0] in debugged and json.loads((tmp_path / "trace.json").read_text())
    assert (tmp_path / "twice.py").read_text() in page.read_text() and TEMPLATE in page.read_text()


@pytest.mark.parametrize("name", ["likeliest", "near_the_top"])
def test_an_example_of_the_readme_runs(smol, name):
    example = ROOT / f"examples/{name}.py"
    assert example.read_text() in (ROOT / "README.md").read_text()
    assert smol.client.run(example, question="What is the capital of France?").strip()


def test_the_docs_name_every_setting_and_library_inferlet():
    def text(*pages):
        return "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)

    assert [name for name in SETTINGS if f"`{flag(name)}`" not in text("cli", "limits")] == []
    assert [
        p for p in ROOT.glob("inferlets/library/*.py") if f"`{p.stem}`" not in text("library")
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
