"""Batch files in every format, as people save them, and runs that go on after they were stopped."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import tokenloom as tl
from tokenloom.cli import generate
from tokenloom.cli.batch import output

from commands import as_command
from helpers import DEADLINE_S, tiny_model, wait_until

PROMPTS = ["Café, one; two", 'He said "no"\nand left', "007"]
SETTINGS = [{"max_tokens": 2}, {"temperature": 0.5, "seed": 7, "ignore_eos": True}, {"stop": ["a", "b"]}]
CLEAN = [{"prompt": prompt} | settings for prompt, settings in zip(PROMPTS, SETTINGS, strict=True)]
CSV = """prompt,max_tokens,temperature,seed,ignore_eos,stop
"Café, one; two",2,,,,
"He said ""no""\nand left",,0.5,7,true,
007,,,,,"[""a"", ""b""]"
"""
PANDAS_CSV = """\
,prompt,max_tokens,temperature,seed,ignore_eos,stop
0,"Café, one; two",2.0,,NaN,,
1,"He said ""no""\nand left",,0.5,7.0,True,
2,007,,,,,"['a', 'b']"
"""
EXCEL_CSV = """\
sep=;
Prompts, for March;;;;;;
;;;;;;
PROMPT;Max Tokens;Temperature ;Seed;Ignore-EOS;Stop;
"Café, one; two";2,00;;;;;
;;;;;;
"He said ""no""\nand left";#N/A;0,5;7,00E+00;TRUE;;
007;;;;;"[""a"", ""b""]";

"""
TYPED_CSV = CSV.replace(
    "prompt,max_tokens,temperature,seed,ignore_eos,", "prompt, max_tokens, temperature, seed, ignore_eos, "
)
TSV = """prompt\tmax_tokens\ttemperature\tseed\tignore_eos\tstop
Café, one; two\t2
"He said ""no""\nand left"\t\t.5\t7\t1
007\t\t\t\t\t["a", "b"]
"""


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_pandas_has_them(unset):
    """Returns the rows with every column in each, and whole numbers as floats."""
    columns = dict.fromkeys([key for row in CLEAN for key in row] + ["messages"], unset)
    return [columns | {key: float(x) if type(x) is int else x for key, x in row.items()} for row in CLEAN]


@pytest.fixture(scope="module")
def llm(wordy):
    with tl.LLM(wordy) as llm:
        yield llm


@pytest.fixture
def batch(llm, wordy, as_function, monkeypatch, tmp_path):
    """Returns a function that saves a file, and runs the command on it with a model that has started already."""
    monkeypatch.setattr(generate, "_start", lambda _: nullcontext(llm))

    def run(name, content, *flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        done = as_function("generate", wordy, "--input", name, "--max-tokens", 4, *flags, cwd=tmp_path)
        done.records = [json.loads(line) for line in done.stdout.split("\n") if line]
        return done

    return run


def outputs_of(done):
    assert done.returncode == 0, done.stderr
    return [record["outputs"] for record in done.records]


def on_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.mark.parametrize("saved", [str, on_windows])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pandas.jsonl", json_lines(as_pandas_has_them(None))),
        ("python.jsonl", json_lines(as_pandas_has_them(float("nan")))),
        ("array.json", json.dumps(as_pandas_has_them(None), indent=2)),
        ("array.jsonl", json.dumps(CLEAN)),
        *((f"lines.{extension}", json_lines(CLEAN)) for extension in ("json", "txt", "csv", "dat")),
        ("plain.csv", CSV),
        ("typed.csv", TYPED_CSV.replace(",2,", ", 2,")),
        ("joined.csv", CSV.replace("007", CSV.split("\n")[0] + "\n007")),
        ("pandas.csv", PANDAS_CSV),
        ("EXCEL.CSV", EXCEL_CSV),
        ("tabs.tsv", TSV),
        ("tabs.csv", TSV),
        ("excel.txt", TSV),
        ("titled.csv", "Prompt,,,,,\n,,,,,\n" + CSV),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_format_gives_the_clean_files_answers(batch, name, content, saved):
    expected = outputs_of(batch("clean.jsonl", json_lines(CLEAN)))
    assert [len(each[0]["token_ids"]) for each in expected[:2]] == [2, 4]
    assert outputs_of(batch(name, saved(content))) == expected


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("four lines.json", '[\n"a, b; c",\n"12"\n]', []),
        ("text.txt", on_windows("a, b; c \n\n  \n12"), []),
        ("text.csv", "a, b; c\n12\n", ["--format", "text"]),
        ("strings.txt", '"a, b; c"\n"12"\n', []),
        ("one column.csv", "My title\n\nPrompt\na, b; c\n12\n", []),
        ("quoted.csv", '"prompt"\n"a, b; c"\n"12"\n', []),
        ("chats.csv", """prompt,messages\n"a, b; c",NaN\nNaN,"[{'role': 'user', 'content': '12'}]"\n""", []),
        ("table.txt", "id\tprompt\n1\ta, b; c\n2\t12\n", ["--format", "tsv"]),
    ],
)
def test_files_of_prompts_alone(batch, name, content, flags):
    assert outputs_of(batch(name, content, *flags)) == outputs_of(batch("clean.jsonl", '"a, b; c"\n"12"'))


def test_a_row_keeps_its_line_and_its_own_columns(batch):
    done = batch("in.csv", 'Title\nID,prompt,max_token,n\n007,"two\nlines",1,\n008,x,NaN,1\n')
    assert [(each["line"], each["input"]) for each in done.records] == [
        (3, {"ID": "007", "prompt": "two\nlines", "max_token": "1", "n": None}),
        (5, {"ID": "008", "prompt": "x", "max_token": "NaN", "n": 1}),
    ]
    assert "These are not settings, and are only copied: 'ID', 'max_token'" in done.stderr


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "in.csv",
            "question,id\nhi,1\n",
            "no header has a column named prompt or messages; the file starts 'question,id'",
        ),
        ("in.csv", "prompt,Prompt\na,b\n", "line 1: there are two columns named prompt"),
        ("in.csv", "prompt\nhi\n".encode("utf-16"), "it has zero bytes, as UTF-16 and workbooks do"),
        ("in.txt", "hi\n".encode("utf-16"), "it has zero bytes, as UTF-16 and workbooks do"),
        ("in.json", '[\n"a",\n"b",\n]', "not JSON: Expecting value: line 4"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_before_the_start_and_loses_nothing(
    batch, tmp_path, name, content, cause
):
    (tmp_path / "out").write_text("earlier")
    done = batch(name, content, "--output", "out")
    assert (done.returncode, (tmp_path / "out").read_text()) == (1, "earlier")
    assert done.stderr.startswith(f"tokenloom: {name}: {cause}")


def test_a_bad_row_names_its_cause_and_the_others_are_answered(batch):
    causes = {
        "a, b,1,2": "it has 4 cells, and the header 2: put quotes around a cell that holds ','",
        'a,"1,000"': "max_tokens=1,000 could be in thousands",
        "a,2.5": "max_tokens=2.5",
        "a,many": "max_tokens='many'",
        ",3": "its prompt is empty",
        "Caf\udce9,1": "not UTF-8",
        '"a" b,1': "a cell's quotes do not pair up",
        "fine,1": None,
        '"never closed,1\nswallowed,1': "so lines 10 to 11 are not answered",
    }
    done = batch("in.csv", "\n".join(["prompt,max_tokens", *causes]).encode(errors="surrogateescape"))
    assert (done.returncode, [each["line"] for each in done.records]) == (1, list(range(2, 11)))
    for record, cause in zip(done.records, causes.values(), strict=True):
        assert cause in record["error"] if cause else "error" not in record
    assert "as NumPy prints an array" in batch("in.csv", "prompt,stop\nHi,['a' 'b']").records[0]["error"]
    assert 'orient="records"' in batch("columns.json", '{"prompt":{"0":"a","1":"b"}}').records[0]["error"]


def test_openais_names_on_a_line_are_obeyed(batch):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 5}}}
    lines = [
        {"max_completion_tokens": 1, "max_tokens": 3, "logprobs": True, "top_logprobs": 2},
        {"response_format": schema, "max_new_tokens": 9},
        {"structured_outputs": {"choice": ["yes"]}, "response_format": "my own note"},
        {"response_format": schema, "guided_regex": "a"},
        {"response_format": {"type": "xml"}},
    ]
    short, five, yes, both, unknown = batch("in.jsonl", json_lines({"prompt": "Hi"} | each for each in lines)).records
    assert [len(scores) for scores in short["outputs"][0]["logprobs"]] == [2]
    assert (five["text"], yes["text"]) == ("5", "yes")
    assert "response_format does not go with guided_regex" in both["error"]
    assert "response_format={'type': 'xml'}" in unknown["error"]


def test_a_setting_in_another_spelling_is_obeyed_or_refused(batch):
    def answer(*flags, **fields):
        (record,) = batch("in.jsonl", json_lines([{"prompt": "Hi"} | fields]), *flags).records
        return record.get("error") or record["outputs"]

    assert answer(use_beam_search=1.0, best_of=4, n=2) == answer(beam_width=4, n=2) != answer(n=2)
    assert answer(response_format="json_object") == answer(response_format='{"type": "json_object"}') != answer()
    assert answer(response_format='{"type"').startswith("response_format='{\"type\"': not JSON")
    assert answer(best_of=3) == "best_of=3: without use_beam_search, it must be 1 or n"
    assert answer(max_completion_tokens=0).startswith("max_completion_tokens=0")
    assert answer("--raw", tools=[{"name": "f"}], tool_choice="required").startswith("tool_choice='required'")


def openai_calls():
    chat = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}]}
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}
    bodies = [
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"model": "other", "prompt": "Hi", "max_tokens": 2.0, "temperature": None}),
        ("/v1/responses", {"input": "Hi"}),
        (
            "/v1/chat/completions",
            chat | tools | {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99},
        ),
        ("/v1/chat/completions", chat | {"top_p": 7}),
        ("/v1/moderations", {"input": "Hi"}),
    ]
    return json_lines(
        {"custom_id": f"c{i}", "method": "POST", "url": url, "body": x} for i, (url, x) in enumerate(bodies)
    )


def test_openais_batch_format_is_answered_in_its_output_format(batch, llm):
    done = batch("calls.jsonl", on_windows(openai_calls() + "{cut"))
    assert (done.returncode, [each["custom_id"] for each in done.records]) == (1, [*(f"c{i}" for i in range(6)), None])
    assert len({each["id"] for each in done.records}) == 7
    chat, completion, response, call, bad = (each["response"] for each in done.records[:5])
    expected = llm.chat([{"role": "user", "content": "Hi"}], tl.SamplingParams(4, temperature=0)).outputs[0].text
    assert ChatCompletion.model_validate(chat["body"]).choices[0].message.content == expected
    assert Response.model_validate(response["body"]).output_text == expected
    expected = llm.generate("Hi", tl.SamplingParams(2, temperature=0)).outputs[0].text
    assert Completion.model_validate(completion["body"]).choices[0].text == expected
    assert call["body"]["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"
    assert (chat["status_code"], done.records[0]["error"], bad["status_code"]) == (200, None, 400)
    assert "line 5: SamplingParams.top_p=7" in done.stderr
    assert [each["error"]["message"][:8] for each in done.records[5:]] == ["url='/v1", "not JSON"]
    assert batch("calls.txt", openai_calls(), "--format", "openai").records == done.records[:6]  # though now cached
    assert chat["body"]["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


MANY = json_lines([{"prompt": f"Number {i}", "top_p": 7 if i == 1 else 0.9, "seed": i} for i in range(8)])


@pytest.fixture
def interrupted(batch, monkeypatch):
    """Returns a function like `batch`, whose run gets Ctrl-C in the middle of its fourth line."""

    def run(*arguments):
        write, lines = output.Output.write, []

        def write_some(self, line, **options):
            lines.append(line)
            write(self, line, **options)
            if len(lines) == 4:
                self._file.truncate(self._file.tell() - 9)
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(output.Output, "write", write_some)
            assert batch(*arguments).returncode == 130

    return run


@pytest.mark.parametrize("content", [MANY, openai_calls()], ids=["prompts", "openai"])
def test_an_unfinished_run_goes_on_and_a_finished_one_is_replaced(batch, interrupted, tmp_path, content):
    command, out = ("in.jsonl", content, "--output", "out.jsonl"), tmp_path / "out.jsonl"
    unbroken = batch("in.jsonl", content)
    interrupted(*command)
    done = batch(*command, "--threads", 1)
    assert (done.returncode, out.read_text()) == (1, unbroken.stdout)
    assert "Going on after the 3 answers" in done.stderr
    assert re.search(r"\d answered, \d failed", unbroken.stderr)[0] in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
    assert "Going on" not in batch(*command).stderr and out.read_text() == unbroken.stdout


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (MANY, ["--max-tokens", 2], "other settings (max_tokens)"),
        (MANY, ["--raw"], "other settings (raw)"),
        (MANY.replace("Number 0", "Number O"), [], "another input"),
    ],
    ids=["max_tokens", "raw", "input"],
)
def test_another_command_sets_the_unfinished_output_aside(batch, interrupted, tmp_path, content, flags, cause):
    interrupted("in.jsonl", MANY, "--output", "out.jsonl")
    assert (
        f"out.jsonl was unfinished, from {cause}" in batch("in.jsonl", content, "--output", "out.jsonl", *flags).stderr
    )
    assert (tmp_path / "out.jsonl").read_text() == batch("in.jsonl", content, *flags).stdout
    assert "Going on after the 3" in batch("in.jsonl", MANY, "--output", "out.unfinished-1.jsonl").stderr
    assert (tmp_path / "out.unfinished-1.jsonl").read_text() == batch("in.jsonl", MANY).stdout


def test_a_line_that_the_run_did_not_write_is_not_kept(batch, interrupted, tmp_path):
    command, out = ("in.jsonl", MANY, "--output", "out.jsonl"), tmp_path / "out.jsonl"
    interrupted(*command)
    out.write_text(out.read_text().replace("Number 2", "Number Z"))
    assert "Going on after the 2 answers" in batch(*command).stderr


def test_a_run_that_lost_its_worker_goes_on_from_the_line_that_failed(batch, tmp_path, monkeypatch):
    command, result = ("in.txt", "a\nb\nc", "--output", "out", "--raw"), tl.GenerationResult.result

    def fail_b(self):
        if self.prompt == "b":
            raise tl.RequestError("Rank 0 was killed")
        return result(self)

    with monkeypatch.context() as patch:
        patch.setattr(tl.GenerationResult, "result", fail_b)
        assert batch(*command).returncode == 1
    done = batch(*command)
    assert (done.returncode, "Going on after the 1 answers" in done.stderr) == (0, True)
    assert not (tmp_path / "out.resume").exists()


def test_two_runs_cannot_write_one_file_and_a_device_needs_no_journal(batch, tmp_path):
    with (tmp_path / "out.resume").open("w") as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        assert "Another run is writing" in batch("in.txt", "Hi", "--output", "out").stderr
    assert batch("in.txt", "Hi", "--output", os.devnull).returncode == 0


def killed_after(num_lines, command, out):
    """Runs the command until its output has this many lines, and then kills it and its workers."""
    program = [Path(sys.executable).with_name("tokenloom"), *map(str, command)]
    with subprocess.Popen(program, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") >= num_lines)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        assert process.wait(DEADLINE_S) == -signal.SIGKILL


@pytest.mark.slow
def test_a_batch_killed_three_times_ends_as_an_unbroken_one_and_never_mixes_models(wordy, tmp_path):
    model, out = shutil.copytree(wordy, tmp_path / "model"), tmp_path / "out.jsonl"
    # Each answer is longer than the last, so that the lines come one by one.
    rows = [{"prompt": f"Number {i}", "max_tokens": 12 * i, "ignore_eos": True, "logprobs": 1} for i in range(1, 41)]
    rows[::2] = [row | {"seed": i, "top_p": 0.9} for i, row in enumerate(rows[::2])]
    (tmp_path / "in.jsonl").write_text(json_lines(rows))
    command = "generate", model, "--input", tmp_path / "in.jsonl"
    unbroken = as_command(*command).stdout
    for num_lines in 3, 10, 17:
        killed_after(num_lines, [*command, "--output", out], out)
    assert 17 <= out.read_bytes().count(b"\n") < len(rows)
    for file in out, tmp_path / "out.jsonl.resume":
        shutil.copy(file, tmp_path / file.name.replace("out", "copy"))
    done = as_command(*command, "--output", out)
    assert (done.returncode, "Going on after" in done.stderr, out.read_bytes()) == (0, True, unbroken.encode())

    tiny_model(vocab_size=50304, eos_token_id=50256, rms_norm_eps=0.1).save_pretrained(model)
    done = as_command(*command, "--output", tmp_path / "copy.jsonl")
    assert "was unfinished, from another model" in done.stderr
    assert not set(unbroken.split("\n")) & set((tmp_path / "copy.jsonl").read_text().strip().split("\n"))
