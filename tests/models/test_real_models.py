"""Real checkpoints from the hub, through the public API, against transformers."""

import pytest
import torch
import transformers

import tokenloom as tl

from helpers import (
    DISTILGPT2,
    SMOL,
    Engine,
    assert_matches_reference,
    bits_alone,
    bits_together,
    reference_model,
    request,
    run,
)

pytestmark = pytest.mark.slow

TEXT = (
    "The tide rises twice a day because the Moon pulls harder on the near side of the Earth than on the far side. "
    "Sailors have kept tables of it for centuries, and a harbour that dries at low water teaches patience. "
)


def start(name):
    with tl.Executor(name, tl.ExecutorConfig(max_beam_width=4, max_num_tokens=96)) as executor:
        yield name, executor, transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def smol():
    yield from start(SMOL)


@pytest.fixture(scope="module")
def gpt2():
    yield from start(DISTILGPT2)


@pytest.mark.parametrize("model", ["smol", "gpt2"])
def test_a_batch_of_different_lengths_matches_transformers(request, model):
    name, executor, tokenizer = request.getfixturevalue(model)
    prompts = [tokenizer.encode(TEXT * 8)[start:][:length] for start, length in enumerate([1, 5, 16, 47, 300])]
    requests = [tl.Request(prompt, 20, output_config=tl.OutputConfig(return_log_probs=True)) for prompt in prompts]
    for prompt, (tokens, log_probs) in zip(prompts, bits_together(executor, requests), strict=True):
        assert_matches_reference(name, prompt, tokens[0][0][len(prompt) :], log_probs[0][0][0])


@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"], ids=["experts", "vlm"]
)
def test_a_mixture_and_the_text_of_a_multimodal_model_match_transformers(name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompts = [theirs.encode(TEXT * 8)[start:][:length] for start, length in enumerate([1, 47, 300])]
    prompts.append(theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    with tl.LLM(name, tl.ExecutorConfig(max_num_tokens=96)) as llm:
        outcomes = bits_together(llm.executor, [request(prompt, 12) for prompt in prompts])
        answer = llm.chat(chat, tl.SamplingParams(max_tokens=20, temperature=0))
        assert answer.prompt_token_ids == prompts[-1] and "Paris" in answer.outputs[0].text
        with pytest.raises(tl.InvalidArgumentError, match="content of the type 'image'"):
            llm.chat([{"role": "user", "content": [{"type": "image"}]}])
    model = reference_model.__wrapped__(name)  # too large to keep
    for prompt, (tokens, log_probs) in zip(prompts, outcomes, strict=True):
        assert_matches_reference(model, prompt, tokens[0][0], log_probs[0][0][0])


def test_pythia_gives_transformers_tokens():
    name = "EleutherAI/pythia-70m"
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    theirs = reference_model(name).generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    assert prompt + Engine(name).run(request(prompt, 24))[0] == theirs[0].tolist()


def test_ten_seeds_give_ten_texts_each_equal_to_its_solo_run(smol):
    _, executor, tokenizer = smol
    requests = [request(tokenizer.encode("Once upon a time"), 24, top_k=50, seed=seed) for seed in range(10)]
    together = bits_together(executor, requests)
    assert len({tokenizer.decode(tokens[0][0]) for tokens, _ in together}) == 10
    assert together == bits_alone(executor, requests)


@pytest.mark.parametrize("early_stopping", [1, 0, 2])
@pytest.mark.parametrize(("width", "length_penalty"), [(3, 0.0), (3, 1.0), (3, 2.0), (4, 1.0)])
def test_beams_equal_transformers(gpt2, width, length_penalty, early_stopping):
    """A full stop is the end token, so that hypotheses finish at many lengths."""
    name, executor, tokenizer = gpt2
    prompt, full_stop = tokenizer.encode("The weather today is very"), tokenizer.encode(".")[0]
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    result = run(executor, request(prompt, 14, beam_width=width, end_id=full_stop, **options))

    expected = reference_model(name).generate(
        torch.tensor([prompt]),
        max_new_tokens=14,
        num_beams=width,
        num_return_sequences=width,
        length_penalty=length_penalty,
        early_stopping=[False, True, "never"][early_stopping],
        eos_token_id=full_stop,
        pad_token_id=full_stop,
        output_scores=True,
        return_dict_in_generate=True,
    )
    beams = [[token for token in row[len(prompt) :] if token != full_stop] for row in expected.sequences.tolist()]
    assert result.output_token_ids == beams
    lengths = [len(beam) + (end is not None) for beam, end in zip(beams, result.end_tokens, strict=True)]
    scores = [total / length**length_penalty for total, length in zip(result.cum_log_probs, lengths, strict=True)]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)
