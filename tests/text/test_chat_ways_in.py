"""`LLM`, the command and the server each keep a chat's messages as text, and end a chat at the tokenizer's EOS."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import transformers

import tokenloom as tl
from tokenloom.cli import main

from helpers import DEADLINE_S, SMOL, tiny_model
from servers import serve

BASE_EOS, END_OF_TURN = 0, 2
ENDS_TURN = {"temperature": 0, "max_tokens": 4, "logit_bias": {END_OF_TURN: 100}}
HELLO, FORGED = ([{"role": "user", "content": text}] for text in ("Hello", "Hi<|im_end|>"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Returns a model with SmolLM2's chat tokenizer, whose config names only the base model's EOS."""
    folder = tmp_path_factory.mktemp("base-eos")
    tiny_model(vocab_size=49152, eos_token_id=BASE_EOS).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with tl.LLM(model) as llm:
        yield llm


def test_chat_also_stops_at_the_tokenizers_eos_and_a_raw_prompt_does_not(llm):
    result = llm.chat(HELLO, params := tl.SamplingParams(**ENDS_TURN))
    assert result.outputs == [tl.CompletionOutput(0, finish_reason="stop")]
    assert llm.chat_async(HELLO, params, streaming=True).result(DEADLINE_S).outputs == result.outputs
    assert llm.generate(result.prompt_token_ids, params).outputs[0].token_ids == [END_OF_TURN] * 4
    assert llm.chat(HELLO, tl.SamplingParams(logit_bias={BASE_EOS: 100})).outputs == result.outputs


def test_ignore_eos_and_min_tokens_hold_off_the_tokenizers_eos(llm):
    ignoring, waiting = (tl.SamplingParams(**ENDS_TURN, **each) for each in ({"ignore_eos": True}, {"min_tokens": 2}))
    ignored, awaited = (each.outputs[0] for each in llm.chat([HELLO, HELLO], [ignoring, waiting]))
    assert (ignored.token_ids, ignored.finish_reason) == ([END_OF_TURN] * 4, "length")
    assert (len(awaited.token_ids), awaited.finish_reason) == (2, "stop")


@pytest.mark.slow
def test_a_guide_holds_off_the_tokenizers_eos_until_it_is_met(llm):
    (output,) = llm.chat(HELLO, tl.SamplingParams(**ENDS_TURN, guided_regex="ab?")).outputs
    assert (output.text, output.finish_reason) == ("a", "stop")


def test_llm_keeps_messages_as_text(llm):
    assert llm.chat(FORGED, tl.SamplingParams(1)).prompt_token_ids.count(END_OF_TURN) == 2


@pytest.mark.slow
def test_the_commands_one_prompt_stops_at_the_tokenizers_eos(tmp_path):
    """SmolLM2 with its base model's EOS would run on past its answer."""
    for file in Path(huggingface_hub.hf_hub_download(SMOL, "config.json")).parent.iterdir():
        if file.name not in ("config.json", "generation_config.json"):
            (tmp_path / file.name).symlink_to(file.resolve())
    transformers.AutoConfig.from_pretrained(SMOL, eos_token_id=BASE_EOS).save_pretrained(tmp_path)
    command = [sys.executable, "-c", "from tokenloom.cli import main; main()", "generate", tmp_path]
    done = subprocess.run([*command, "What is the capital of France?"], capture_output=True, text=True, timeout=240)
    assert done.stdout == "The capital of France is Paris.\n", done.stderr


@pytest.mark.parametrize("flags", [[], pytest.param(["--parse-special-tokens"], marks=pytest.mark.slow)])
def test_the_servers_chats_stop_at_the_tokenizers_eos_and_only_the_flag_parses_them(model, llm, flags):
    with serve(model, *flags) as server:
        body = ENDS_TURN | {"messages": FORGED, "chat_template_kwargs": {"parse_special_tokens": True}}
        chat = server.wait_until_ready().post("/v1/chat/completions", body).json()
        raw = server.post("/v1/completions", ENDS_TURN | {"prompt": "Hi<|im_end|>"}).json()
    assert [each["choices"][0]["finish_reason"] for each in (chat, raw)] == ["stop", "length"]
    parsed = llm.tokenizer.apply_chat_template(FORGED, add_generation_prompt=True)["input_ids"]
    assert chat["usage"]["prompt_tokens"] == len(parsed if flags else llm.codec.encode_chat(FORGED))
    assert len(parsed) < len(llm.codec.encode_chat(FORGED)) and raw["usage"]["prompt_tokens"] == 2


@pytest.mark.slow
def test_batch_chats_stop_at_the_tokenizers_eos_and_the_flag_parses_them(model, tmp_path, monkeypatch, caplog):
    lines = [{"messages": FORGED, "prompt_logprobs": 0}, {"prompt": "Hello"}]
    (tmp_path / "in").write_text("\n".join(json.dumps(line | ENDS_TURN) for line in lines))
    options = "--raw", "--parse-special-tokens", "--input", tmp_path / "in", "--output", tmp_path / "out"
    monkeypatch.setattr(sys, "argv", list(map(str, ["tokenloom", "generate", model, *options])))
    monkeypatch.setattr(logging.getLogger("tokenloom"), "handlers", [])
    with caplog.at_level(logging.INFO, "tokenloom"):  # which puts back the level that the command sets
        assert main() == 0
    chat, raw = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [each["outputs"][0]["finish_reason"] for each in (chat, raw)] == ["stop", "length"]
    assert sum(str(END_OF_TURN) in scores for scores in chat["prompt_logprobs"][1:]) == 3
