"""The JavaScript SDK, against the Python SDK and transformers."""

import base64
import re
import shutil
import subprocess

import pytest

import reference
from builds import NODE_TOOLS, build, new, try_build
from stack import ROOT, TESTS, cli
from tartlet import TartletError
from tartlet_sdk import Context, Grammar, Sampler

CASES = TESTS / "guests/cases.ts"
PROMPT = "the quick dog"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = new("js", tmp_path_factory.mktemp("js") / "mon projet é")
    (folder / "main.js").rename(folder / "answer.js")
    (example,) = re.findall(r"```js\n(.*?)```", (ROOT / "docs/languages.md").read_text(), re.S)
    (folder / "documented.js").write_text(example)
    shutil.copy(CASES, folder / "main.ts")
    build(folder)
    return folder


@pytest.fixture(scope="module")
def ref(daemon, project):
    return daemon._ref(project)


@pytest.fixture
def js(client, ref):
    return lambda case, on=client: on.run(ref, prompt=PROMPT, case=case)


def test_the_template_answers_as_pythons_does(client, ref, tmp_path):
    words = "--prompt", 'the "dog" é🦀', "--max-tokens", 12
    python, javascript = (
        cli("run", "--server", client.url, inferlet, *words)
        for inferlet in (new("python", tmp_path / "answer.py"), ref)
    )
    assert (javascript.stdout, javascript.stderr) == (python.stdout, "") and python.stdout.strip()


def test_the_types_of_the_sdk_and_its_users_check(project):
    """cases.ts also expects an error, which types that allow anything wouldn't give."""
    done = subprocess.run([NODE_TOOLS / "tsc"], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_hook_is_built_through_the_wit_beside_imports_of_its_first_version(js):
    tokens, recorded = js("hook")
    assert tokens == [12, 14] == list(memoryview(base64.b64decode(recorded)).cast("q"))


def test_the_example_in_the_docs_runs(js):
    assert isinstance(js("documented"), str)


@pytest.mark.parametrize("model", ["llama", "thinker"])
def test_a_conversation_is_that_of_the_python_sdk(js, guest, model, request):
    async def main(prompt):
        context = Context().append("the ").system("quick").user(prompt)
        top = await context.next(3)
        first = await context.generate(5, top=2, entropy=True)
        sampler = Sampler(0.9, top_k=40, seed=2**64 - 7, bias={300: 2})
        context.user("<|im_end|> é🦀").assistant("the", open=True)
        await context.generate(6, sampler=sampler, ignore_eos=True)
        chosen = await context.user("which?").generate(grammar=Grammar.choice(["the", "dog"]))
        stopped = await Context().append(prompt).generate(40, stop=["e", 9])
        return {
            "tokens": context.tokens,
            "messages": context.messages,
            "top": [token for token, _ in top],
            "tops": [[token for token, _ in step.top] for step in first.steps],
            "ends": [[r.text, r.finish_reason, r.stopped_by] for r in (first, chosen, stopped)],
            "numbers": [top[0][1], first.logprob, first.steps[0].entropy],
        }

    guest = guest.on(request.getfixturevalue(model))
    found, expected = js("conversation", guest.client), guest(main, prompt=PROMPT)
    tolerance = reference.TOLERANCE["float32"]
    assert found.pop("numbers") == pytest.approx(expected.pop("numbers"), abs=tolerance)
    assert found == expected


def test_branches_share_their_prompt_and_their_steps(client, ref, guest):
    async def main(prompt):
        context = Context().append(prompt)
        return [
            (await context.fork().generate(20, sampler=Sampler(seed=n), ignore_eos=True)).tokens
            for n in range(8)
        ]

    before = client.status()["models"][0]["steps"]
    run = client.launch(ref, prompt=PROMPT, case="branches")
    found = run.result()
    assert client.status()["models"][0]["steps"] - before < 8 * 20 / 2
    assert run.usage["computed_tokens"] <= found["length"] + 8 * 20
    assert found["replies"] == guest(main, prompt=PROMPT)


def test_a_context_holds_exactly_the_steps_that_were_yielded(js, llama):
    expected = reference.greedy(llama, reference.tokenizer(llama).encode(PROMPT), 8)
    cancelled = {"reason": "cancelled", "abandoned": "cancelled"}
    assert js("cancelling") == {"tokens": [expected] * 2} | cancelled


def test_a_refusal_has_its_kind_and_changes_nothing(js):
    kinds = ["invalid-argument"] * 8 + ["not-found", "busy", "closed", "closed"]
    assert js("refusals") == {"kinds": kinds, "unchanged": True}


def test_timers_messages_and_the_wit_itself_share_the_one_wait(client, ref):
    run = client.launch(ref, prompt=PROMPT, case="messages")
    events = run.events()
    assert next(e["value"] for e in events if e["type"] == "output") == "timer"
    assert "waiting" in next(e["value"] for e in events if e["type"] == "log")
    run.send({"a": [1]})
    run.send("é")
    run.close_input()
    assert run.result() == [{"a": [1]}, "é", None]


def line_of(text):
    return next(n for n, line in enumerate(CASES.read_text().split("\n"), 1) if text in line)


@pytest.mark.parametrize(
    ("args", "kind", "words"),
    [
        ({"case": "throws"}, "failed", f"main.ts, line {line_of('too far')}: RangeError: too far"),
        ({"case": "throwsText"}, "failed", "just text"),
        ({"case": "throwsInTimer"}, "failed", "Error: late"),
        ({"case": "hostError"}, "not-found", "no model is served"),
        ({"case": "emptyContext"}, "invalid-argument", "an empty context"),
        ({"case": "deadlock"}, "failed", "deadlock"),
        ({"case": "badResult"}, "invalid-argument", "must be a JSON value"),
        ({"max_tokens": 1.5}, "bad-arguments", "max_tokens is 1.5"),
        ({"promt": ""}, "bad-arguments", "no argument 'promt'"),
    ],
)
def test_what_is_thrown_is_reported_and_doesnt_trap(client, ref, args, kind, words):
    with pytest.raises(TartletError) as error:
        client.run(ref, prompt=PROMPT, **args)
    assert error.value.kind == kind and words in error.value.message


@pytest.mark.parametrize(
    ("source", "words"),
    [("\nexport const = 1;", "bad.js:2"), ('import "absent";', 'cannot find "absent"')],
)
def test_a_failed_build_gives_the_cause(source, words, tmp_path):
    (tmp_path / "bad.js").write_text(source)
    done = try_build(tmp_path / "bad.js")
    assert done.returncode == 1 and words in done.stderr and "node_modules" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bad.js"]
