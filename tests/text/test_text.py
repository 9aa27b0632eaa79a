"""The text layer: decoding, stop strings and words on real tokenizers, and `LLM` on real and tiny models."""

import asyncio
import json
import shutil

import pytest
import torch
import transformers

import tokenloom as tl
from tokenloom import SamplingParams
from tokenloom.text.stream import TextStream
from tokenloom.text.tokenizer import Tokenizer

from helpers import DEADLINE_S, SMOL, assert_blocks_come_back, reference_logits, reference_model, request, run

CAPITAL = "The capital of France is"


def greedy(max_tokens=16, **options):
    return SamplingParams(max_tokens, temperature=0, **options)


def llama_tokenizer(size=300):
    """Llama 2's kind: SentencePiece pieces, a leading space of its own, a BOS, and bytes for what it lacks."""
    pieces = ["<unk>", "<s>", "</s>", *"▁.isthedLon", "▁i", "▁is", "on", "Lon", "don", "▁Lon", "▁London"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("▁", "i"), ("▁i", "s"), ("o", "n"), ("L", "on"), ("d", "on"), ("▁", "Lon"), ("▁Lon", "don")]
    vocab = {piece: i for i, piece in enumerate(list(dict.fromkeys(pieces))[:size])}
    return transformers.LlamaTokenizer(vocab, merges, add_bos_token=True)


@pytest.fixture(scope="module")
def llm():
    with tl.LLM(SMOL) as llm:
        yield llm


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer.load(SMOL)


def chunks(tokenizer, tokens, **options):
    stream, texts = TextStream(tokenizer, SamplingParams(**options)), []
    for token in tokens:
        texts.append(stream.add(token))
        if stream.stop_string:
            return texts
    return [*texts, stream.finish()]


def ids_of(tokenizer, *pieces):
    return [token for piece in pieces for token in tokenizer.tokenizer.encode(piece, add_special_tokens=False)]


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
@pytest.mark.parametrize("text", [" is the 聪明 😊", "  two spaces , and .", "नमस्ते 👩‍👩‍👧\n\tशांति", "a \ufffd b"])
def test_chunks_join_to_the_text(byte_level, kind, text):
    tokenizer = byte_level if kind == "byte level" else Tokenizer(llama_tokenizer())
    tokens = ids_of(tokenizer, f"Lon.{text}")[len(ids_of(tokenizer, "Lon.")) :]
    assert "".join(chunks(tokenizer, tokens)) == text
    assert all(text.startswith("".join(chunks(tokenizer, tokens[:cut]))) for cut in range(len(tokens)))


def test_a_real_sentencepiece_model_keeps_the_first_space():
    tokenizer = Tokenizer.load("google-t5/t5-small")
    assert chunks(tokenizer, ids_of(tokenizer, "is the house")) == [" is", " the", " house", ""]


def test_stops_off_a_token_border(byte_level):
    assert chunks(byte_level, ids_of(byte_level, " is", " Paris", "."), stop="Pari") == [" is", " "]
    assert chunks(byte_level, ids_of(byte_level, "x", "DE", "F", "y"), stop=["zz", "DEF"]) == ["x", "", ""]
    assert (
        "".join(chunks(byte_level, ids_of(byte_level, "x", "DE", "FG"), stop="EF", include_stop_str_in_output=True))
        == "xDEF"
    )


def test_held_text_arrives_in_the_end(byte_level, llm):
    assert chunks(byte_level, ids_of(byte_level, "x", "EN"), stop="END") == ["x", "", "EN"]
    (output,) = llm.generate(CAPITAL, greedy(1, stop="Paris!")).outputs
    assert (output.text, output.finish_reason) == (" Paris", "length")


def test_words_are_banned_with_and_without_their_space(llm):
    tokenizer = Tokenizer(llama_tokenizer())
    spellings = [tokenizer.tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer.spellings("London")]
    assert sorted(spellings) == [["Lon", "don"], ["▁London"]]
    assert llm.codec.spellings(" Paris") == llm.codec.spellings("Paris")[::-1]
    assert "Paris" in llm.generate(CAPITAL, greedy(4)).outputs[0].text
    assert "Paris" not in llm.generate(CAPITAL, greedy(4, bad_words=["Paris"])).outputs[0].text
    assert llm.generate(CAPITAL, greedy(4, stop="Paris")).outputs[0].text == " "


def test_eos_list_and_template_file(tiny, tmp_path, executor):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with pytest.raises(tl.ModelError, match="tokenizer"):
        Tokenizer.load(str(folder))
    llama_tokenizer(size=96).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{% for m in messages %}{{ m.content }}.{% endfor %}")
    messages = [{"role": "user", "content": "London is"}]
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    ((first,),) = run(executor, request(prompt, 1)).output_token_ids
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, first]}))

    with tl.LLM(folder) as llm:
        result = llm.chat(messages, greedy())
        assert (result.prompt_token_ids, prompt.count(1)) == (prompt, 1)
        assert result.outputs == [tl.CompletionOutput(0, finish_reason="stop")]
        assert [each.outputs for each in llm.generate_async(prompt, greedy(), streaming=True)] == [result.outputs]
        assert len(llm.chat(messages, greedy(ignore_eos=True)).outputs[0].token_ids) == 16
        assert chunks(llm.codec, [96, 100, *ids_of(llm.codec, "is")]) == ["", "", " is", ""], "ids past the tokenizer's"


def test_chat_equals_transformers(llm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = reference_model(SMOL).generate(**inputs, max_new_tokens=40)[0, inputs.input_ids.shape[1] :]
    first, second = llm.chat([messages, messages], [greedy(40), greedy(2)])
    assert first.outputs[0].text == llm.tokenizer.decode(expected, skip_special_tokens=True)
    assert (first.outputs[0].finish_reason, second.outputs[0].finish_reason) == ("stop", "length")


def test_streaming_yields_the_same_object_with_diffs(llm):
    params = SamplingParams(12, seed=1, n=2, logprobs=1)
    result, texts, tokens = llm.generate_async(CAPITAL, params, streaming=True), ["", ""], [[], []]
    for step in result:
        assert step is result
        for output in step.outputs:
            texts[output.index] += output.text_diff
            tokens[output.index] += output.token_ids_diff
    whole = llm.generate(llm.tokenizer.encode(CAPITAL), params).outputs
    assert (texts, tokens) == ([each.text for each in whole], [each.token_ids for each in whole])
    assert [each.logprobs for each in result.outputs] == [each.logprobs for each in whole]
    assert texts[0] != texts[1]


async def test_results_can_be_awaited_and_aborted(llm):
    short = llm.generate_async(CAPITAL, greedy(3))
    long = llm.generate_async(CAPITAL, greedy(None, ignore_eos=True), streaming=True)
    assert (await asyncio.wait_for(short, DEADLINE_S)).finished
    with pytest.raises(TimeoutError):
        long.result(timeout=0.05)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(long.aresult(), 0.05)
    async for _ in long:
        long.abort()
    assert (long.aborted(), long.outputs[0].finish_reason) == (True, "cancelled")
    assert long.outputs[0].text.startswith(short.outputs[0].text)


def test_a_stop_string_ends_only_its_own_sequence(llm):
    free = llm.generate(CAPITAL, SamplingParams(30, seed=1, n=2, ignore_eos=True)).outputs
    stop = next(word for word in free[0].text.split()[2:] if word not in free[1].text)
    stopped = llm.generate(CAPITAL, SamplingParams(30, seed=1, n=2, ignore_eos=True, stop=stop, logprobs=0)).outputs
    assert (stopped[0].text, stopped[0].stop_reason) == (free[0].text.partition(stop)[0], stop)
    assert (stopped[1].text, stopped[1].finish_reason) == (free[1].text, "length")
    chosen = [each[token].logprob for token, each in zip(stopped[0].token_ids, stopped[0].logprobs, strict=True)]
    assert stopped[0].cumulative_logprob == pytest.approx(sum(chosen))
    assert_blocks_come_back(llm.executor)


def test_stop_token_ids_and_min_tokens(llm):
    paris, following = llm.generate(CAPITAL, greedy(2)).outputs[0].token_ids
    (output,) = llm.generate(CAPITAL, greedy(stop_token_ids=[following])).outputs
    assert (output.token_ids, output.finish_reason, output.stop_reason) == ([paris], "stop", following)
    assert len(llm.generate(CAPITAL, greedy(6, stop="Paris", min_tokens=2)).outputs[0].token_ids) > 2


def test_penalty_scope_and_prompt_logprobs(llm):
    prompt = llm.tokenizer.encode("go stop go stop go stop go stop go")

    def scores(**options):
        return llm.generate(prompt, greedy(1, logprobs=2, prompt_logprobs=0, **options))

    plain = scores()
    assert scores(frequency_penalty=2, presence_penalty=2).outputs[0].logprobs == plain.outputs[0].logprobs
    assert plain.outputs[0].token_ids == [prompt[1]] != scores(repetition_penalty=2).outputs[0].token_ids
    expected = reference_logits(SMOL, prompt).log_softmax(-1)
    assert plain.prompt_logprobs == [None] + [
        {token: (pytest.approx(float(expected[i, token]), abs=1e-3), None)} for i, token in enumerate(prompt[1:])
    ]
    assert [each.rank for each in plain.outputs[0].logprobs[0].values()] == [1, 2]


def test_penalties_come_before_the_temperature_as_in_vllm(llm):
    params = SamplingParams(2, temperature=0.5, top_k=1, presence_penalty=1, logprobs=0)
    result = llm.generate("ha ha ha ha", params)
    first, second = result.outputs[0].token_ids
    logits = reference_logits(SMOL, [*result.prompt_token_ids, first])[-1]
    logits[first] -= 1
    assert result.outputs[0].logprobs[1][second].logprob == pytest.approx(
        float((logits / 0.5).log_softmax(0)[second]), abs=1e-3
    )


def test_beams(llm):
    ids = torch.tensor([llm.tokenizer.encode(CAPITAL)])
    expected = reference_model(SMOL).generate(ids, max_new_tokens=6, num_beams=3, num_return_sequences=2)
    params = greedy(6, beam_width=3, n=2)
    assert [each.token_ids for each in llm.generate(CAPITAL, params).outputs] == expected[:, ids.shape[1] :].tolist()
    assert (
        llm.generate_async(CAPITAL, params, streaming=True).result(DEADLINE_S).outputs
        == llm.generate(CAPITAL, params).outputs
    )
    assert llm.generate(CAPITAL, greedy(beam_width=2, stop=".", length_penalty=0)).outputs[0].text == " Paris"


def test_a_beams_stop_string_does_not_begin_in_the_prompt(llm):
    stopped, free = (
        llm.generate("I live in the United", greedy(4, beam_width=2, stop=stop)) for stop in ("United States", None)
    )
    assert stopped.outputs == free.outputs
    assert free.outputs[0].text.startswith(" States")


@pytest.mark.parametrize(
    ("prompts", "error", "message"),
    [
        (["fine", ""], tl.InvalidArgumentError, "no tokens"),
        ("\ud83d", tl.InvalidArgumentError, "not a character"),
        ({"text": "x"}, tl.InvalidArgumentError, "'text' is not supported"),
        (None, tl.InvalidArgumentError, "prompts="),
        (["fine", "word " * 9000], tl.RequestError, "Prompt length"),
    ],
)
def test_a_bad_prompt_raises_and_leaves_nothing_running(llm, prompts, error, message):
    llm.generate("warm", greedy(1))
    with pytest.raises(error, match=message):
        llm.generate(prompts, greedy(None, ignore_eos=True))
    assert_blocks_come_back(llm.executor)
