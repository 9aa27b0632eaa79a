"""Real checkpoints, and folders that sentence-transformers has saved, against that library itself."""

import numpy as np
import openai
import pytest
import torch

import tokenloom as tl

from helpers import DEADLINE_S, SMOL
from pooled_models import TEXTS, assert_close, save_pooled, tiny_encoder
from servers import serve, serve_as_command

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
PASSAGES = [*TEXTS, "  Größe zählt, 東京 🙂 [SEP] <pad> too\n", "It rained all day in the hills. " * 90]
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def st():
    import sentence_transformers  # which takes seconds

    return sentence_transformers


def test_minilm_through_the_command_and_the_openai_client(st):
    with serve_as_command(EMBEDDER) as server:
        url = f"{server.wait_until_ready().url}/v1"
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=DEADLINE_S)

        def embed(texts):
            return [
                each.embedding for each in client.embeddings.create(model=EMBEDDER, input=texts, extra_body=CUT).data
            ]

        together = embed(PASSAGES)
        assert [embed(text)[0] for text in PASSAGES] == together and embed(PASSAGES[::-1] * 3) == together[::-1] * 3
    assert_close(together, st.SentenceTransformer(EMBEDDER, device="cpu").encode(PASSAGES))


def test_the_cross_encoder_through_a_server(st):
    with serve(RERANKER) as server:

        def scores(documents):
            results = server.post("/v1/rerank", {"query": TEXTS[1], "documents": documents} | CUT).json()["results"]
            return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]

        together = scores(PASSAGES)
        assert [scores([text])[0] for text in PASSAGES] == together and scores(PASSAGES[::-1] * 3) == together[::-1] * 3
    assert_close(together, st.CrossEncoder(RERANKER, device="cpu").predict([(TEXTS[1], text) for text in PASSAGES]))


def test_roberta(st):
    with tl.LLM("FacebookAI/roberta-base") as llm:
        ours = llm.embed(PASSAGES, **CUT)
    assert_close(ours, st.SentenceTransformer("FacebookAI/roberta-base", device="cpu").encode(PASSAGES))


@pytest.mark.parametrize("has_template", [False, True])
def test_a_decoder(st, tmp_path, has_template):
    """sentence-transformers puts texts through the chat template if the tokenizer had one when it was saved."""
    options = {"model_kwargs": {"dtype": torch.float32}, "config_kwargs": {"num_hidden_layers": 4}}
    options["processor_kwargs"] = {"model_max_length": 64} | ({} if has_template else {"chat_template": None})
    theirs = st.SentenceTransformer(SMOL, device="cpu", prompts={"query": "Find this: "}, **options)
    theirs.save(str(tmp_path))
    texts = list(filter(None, PASSAGES))
    with tl.LLM(tmp_path) as llm:
        assert llm.executor.model_info.pooling.uses_chat_template == has_template
        for name in None, "query":
            expected = theirs.encode(texts, prompt_name=name, normalize_embeddings=True)
            assert_close(llm.embed(texts, prompt_name=name, normalize=True, **CUT), expected)


def test_a_saved_pipeline_with_every_setting(st, tmp_path):
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(save_pooled(tmp_path / "base", tiny_encoder("xlm-roberta")), max_seq_length=40)
    pooling = modules.Pooling(48, ("weightedmean", "cls", "max", "mean_sqrt_len_tokens"), include_prompt=False)
    layers = [modules.Dense(192, 30, activation_function=torch.nn.GELU()), modules.Dropout(), modules.Normalize()]
    prompts = {"prompts": {"query": "q: ", "document": "a text: "}, "default_prompt_name": "document"}
    st.SentenceTransformer(modules=[first, pooling, *layers], truncate_dim=20, **prompts).save(str(tmp_path / "saved"))
    theirs = st.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    with tl.LLM(tmp_path / "saved") as llm:
        for options in {}, {"prompt_name": "query"}, {"prompt": ""}:
            assert_close(llm.embed(PASSAGES, **options, **CUT), theirs.encode(PASSAGES, **options))
        cosines = theirs.similarity(theirs.encode_query(TEXTS[:1]), theirs.encode_document(PASSAGES))
        assert_close(llm.score(TEXTS[0], PASSAGES, **CUT), cosines[0])


@pytest.mark.parametrize(("family", "num_labels"), [("xlm-roberta", 1), ("bert", 3)])
def test_a_saved_cross_encoder(st, tmp_path, family, num_labels):
    settings = {"max_length": 41, "activation_fn": torch.nn.Tanh(), "prompts": {"q": "q: "}, "default_prompt_name": "q"}
    st.CrossEncoder(save_pooled(tmp_path / "base", tiny_encoder(family, num_labels)), **settings).save(
        str(tmp_path / "saved")
    )
    expected = st.CrossEncoder(str(tmp_path / "saved"), device="cpu").predict(
        list(zip(PASSAGES[::-1], PASSAGES, strict=True))
    )
    with tl.LLM(tmp_path / "saved") as llm:
        assert_close(llm.score(PASSAGES[::-1], np.array(PASSAGES), **CUT), expected)
