"""`LLM.embed` and `LLM.score`, and the tokens that they make of texts."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import tokenloom as tl
from tokenloom.text.pooled_inputs import InputMaker

from pooled_models import (
    NORMALIZE,
    TEXTS,
    assert_close,
    hidden_states,
    logits_of,
    pooling,
    save_pooled,
    tiny_encoder,
    tiny_tokenizer,
)

PROMPTS = {"query": "Q: ", "document": "d: "}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    settings = {"text": {"max_seq_length": 50, "do_lower_case": True}, "pipeline": {"prompts": PROMPTS}}
    modules = pooling("mean", include_prompt=False), NORMALIZE
    with tl.LLM(save_pooled(tmp_path_factory.mktemp("embedder"), tiny_encoder(), *modules, **settings)) as llm:
        yield llm


def embedding_of(text, num_skipped=0, **options):
    rows = hidden_states(tiny_encoder(), tiny_tokenizer().encode(text.lower(), **options))
    return normalize(rows[num_skipped:].mean(0), dim=0)


def maker_of(task, tokenizer=None, **info):
    model = tl.ModelInfo(101, 21, [], pooling=tl.PoolingInfo(task, ("cls",), 1, **info))
    return InputMaker(tokenizer or tiny_tokenizer(), model)


def test_texts_ids_prompts_and_dimensions(embedder):
    rows = embedder.embed(TEXTS)
    assert rows.dtype == np.float32 and embedder.embed([]).shape == (0, 48)
    assert_close(rows, torch.stack(list(map(embedding_of, TEXTS))))
    ids = tiny_tokenizer().encode(TEXTS[1].lower())
    for same in TEXTS[1], ids, np.array(ids):
        assert embedder.embed(same).tolist() == rows[1].tolist()
    assert_close(embedder.embed([ids], dimensions=8)[0], normalize(torch.tensor(rows[1, :8]), dim=0))
    assert_close(embedder.embed(TEXTS[0], prompt_name="query"), embedding_of(f"Q: {TEXTS[0]}", num_skipped=3))


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder):
    long = "ab " * 30
    with pytest.raises(tl.InvalidArgumentError, match=r"texts\[1\] has 62 tokens, and this model takes 50: .*=-1"):
        embedder.embed(["a", long])
    with pytest.raises(tl.InvalidArgumentError, match="has over 50 tokens"):
        embedder.embed(long * 10_000)
    for given, kept in (-1, 50), (9, 9), (512, 50):
        expected = embedding_of(long, truncation=True, max_length=kept)
        for text in long, " " * 100_000 + long * 10_000, tiny_tokenizer().encode(long):
            assert_close(embedder.embed(text, truncate_prompt_tokens=given), expected)


def test_an_embedding_model_scores_by_cosine(embedder):
    expected = embedder.embed(TEXTS, prompt_name="document") @ embedder.embed(TEXTS[1], prompt_name="query")
    assert_close(embedder.score(TEXTS[1], TEXTS), expected, 1e-6)


def test_a_cross_encoder(tmp_path):
    model = tiny_encoder(num_labels=1, sbert_ce_default_activation_function="torch.nn.modules.activation.Tanh")
    pairs = tiny_tokenizer()([TEXTS[1]] * len(TEXTS), TEXTS)
    logits = torch.cat([logits_of(model, *pair) for pair in zip(pairs.input_ids, pairs.token_type_ids, strict=True)])
    with tl.LLM(save_pooled(tmp_path, model)) as llm:
        assert_close(scores := llm.score(TEXTS[1], TEXTS), logits.tanh())
        assert_close(llm.score([TEXTS[1]] * len(TEXTS), TEXTS, use_activation=False), logits)
        assert llm.score(TEXTS[1], TEXTS[0]) == scores[0]
        with pytest.raises(tl.InvalidRequestError, match="is a cross-encoder and gives no embeddings"):
            llm.embed("a")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("most", [20, 21])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(side, most):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.truncation_side, lengths = side, (0, 3, 8, 9, 10, 17, 25)
    pairs = [("abcdefghijklmnopqrstuvwxyz"[:m], "zyxwvutsrqponmlkjihgfedcba"[:n]) for m in lengths for n in lengths]
    queries, documents = map(list, zip(*pairs, strict=True))
    ours = maker_of("score", tokenizer).of_pairs("documents", queries, documents, "", most)
    theirs = tokenizer(queries, documents, truncation="longest_first", max_length=most)
    assert [each.tokens for each in ours] == theirs.input_ids
    assert [each.token_types for each in ours] == theirs.token_type_ids


def test_a_chat_template_keeps_its_end_when_the_text_is_cut():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = "{% for each in messages %}{{ each.role[0] }}: {{ each.content }} [SEP] ? {% endfor %}"
    short, long = maker_of("embed", tokenizer, uses_chat_template=True).of_texts("texts", ["b", "b " * 30], "p", 12)
    assert tokenizer.convert_ids_to_tokens(short.tokens) == "s : p [SEP] ? u : b [SEP] ?".split()  # noqa: SIM905
    assert long.tokens == short.tokens[:-2] + short.tokens[-3:-2] * 2 + short.tokens[-2:]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda llm: llm.generate("a"), "cannot generate text.*LLM.embed"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "cannot generate text"),
        (lambda llm: llm.embed(None), "texts=None"),
        (lambda llm: llm.embed(["a", [2, 3]]), r"texts\[1\]=\[2, 3\]: expected a text"),
        (lambda llm: llm.embed([[7, 8]]), r"not from this model's tokenizer, which makes \[2, ..., 3\]"),
        (lambda llm: llm.embed([2, 999, 3]), "holds 999"),
        (lambda llm: llm.embed("\ud800"), "not a character"),
        (lambda llm: llm.embed("a", dimensions=0), "dimensions=0"),
        (lambda llm: llm.embed("a", prompt_name="x"), "prompt_name='x': this model has .'query', 'document'"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=2), "truncate_prompt_tokens=2"),
        (lambda llm: llm.score(["a", "b"], ["c"] * 3), "query has 2 texts for 3 documents"),
        (lambda llm: llm.score("a", [3]), r"documents\[0\]=3"),
    ],
)
def test_bad_calls_are_refused_by_name(embedder, call, reason):
    with pytest.raises(tl.InvalidArgumentError, match=reason):
        call(embedder)
