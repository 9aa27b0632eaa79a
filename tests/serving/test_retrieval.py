"""`/v1/embeddings` and `/v1/rerank` on tiny models, with OpenAI's client and with plain HTTP."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from torch.nn.functional import normalize

from helpers import DEADLINE_S, wait_until
from pooled_models import (
    NORMALIZE,
    TEXTS,
    assert_close,
    hidden_states,
    logits_of,
    pooling,
    save_decoder,
    save_pooled,
    tiny_encoder,
    tiny_tokenizer,
)
from servers import fields_of, serve

LONG = "a " * 100


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_pooled(tmp_path_factory.mktemp("embedder"), tiny_encoder(), pooling("mean"), NORMALIZE)
    with serve(folder, "--max-rows", 3, "--max-reply-bytes", 100_000) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with serve(save_pooled(tmp_path_factory.mktemp("reranker"), tiny_encoder(num_labels=1))) as server:
        yield server.wait_until_ready()


def test_a_call_is_logged_and_timed(embedder, caplog):
    caplog.set_level("INFO", "tokenloom")
    before = embedder.metric("queue_time_seconds_count")
    reply = embedder.post("/v1/embeddings", {"input": TEXTS})
    (line,) = wait_until(lambda: [fields_of(x) for x in caplog.messages if reply.headers["x-request-id"] in x])
    assert (line["outcome"], int(line["prompt_tokens"])) == ("finished", reply.json()["usage"]["prompt_tokens"])
    assert embedder.metric("queue_time_seconds_count") == before + len(TEXTS)


def test_the_openai_client(embedder):
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none", max_retries=0, timeout=DEADLINE_S)
    name, ids, model = client.models.list().data[0].id, tiny_tokenizer()(TEXTS).input_ids, tiny_encoder()

    def embed(given, **options):
        reply = client.embeddings.create(model=name, input=given, **options)
        assert [each.index for each in reply.data] == list(range(len(reply.data))) and reply.model == name
        return [each.embedding for each in reply.data], reply.usage.prompt_tokens

    vectors, num_tokens = embed(TEXTS)  # in base64, and more than --max-rows
    assert_close(vectors, normalize(torch.stack([hidden_states(model, each).mean(0) for each in ids])))
    assert embed(TEXTS, encoding_format="float") == embed(ids) == (vectors, sum(map(len, ids)))
    assert embed(TEXTS[0]) == embed(ids[0]) == (vectors[:1], len(ids[0]))
    assert_close(embed(TEXTS, dimensions=7)[0], normalize(torch.tensor(vectors)[:, :7]))
    assert embed(LONG, extra_body={"truncate_prompt_tokens": 9})[1] == 9
    with pytest.raises(openai.BadRequestError, match=r"input\[0\] has 102 tokens.*truncate_prompt_tokens"):
        embed(LONG)
    assert embedder.metric("prompt_tokens_total") > num_tokens


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking(reranker, route):
    pairs, model = tiny_tokenizer()(["a city"] * len(TEXTS), TEXTS), tiny_encoder(num_labels=1)
    scores = torch.cat(
        [logits_of(model, *x) for x in zip(pairs.input_ids, pairs.token_type_ids, strict=True)]
    ).sigmoid()
    reply = reranker.post(route, {"query": "a city", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}).json()
    best = scores.argsort(descending=True)[:3].tolist()
    assert [(each["index"], each["document"]) for each in reply["results"]] == [(i, {"text": TEXTS[i]}) for i in best]
    assert_close([each["relevance_score"] for each in reply["results"]], scores[best])
    assert reply["usage"]["total_tokens"] == sum(map(len, pairs.input_ids))


def test_documents_are_cut_on_request(reranker):
    def results(document, **fields):
        body = {"query": "b", "documents": [document], "return_documents": False}
        return reranker.post("/v1/rerank", body | fields).json()["results"]

    assert results(LONG, max_tokens_per_doc=2) == results(LONG, truncate_prompt_tokens=6) == results("a a")
    assert "document" not in results("a")[0]


@pytest.mark.parametrize(
    ("route", "body", "status", "reason"),
    [
        ("/v1/embeddings", {}, 400, "`input`"),
        ("/v1/embeddings", {"input": []}, 400, "input has 0 entries"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "input has 2049 entries"),
        ("/v1/embeddings", {"input": ["a"] * 100}, 400, "--max-reply-bytes"),
        ("/v1/embeddings", {"input": ["a", 1]}, 400, "input[1]"),
        ("/v1/embeddings", {"input": [[15339, 1917]]}, 400, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, 400, "dimensions=49"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, 400, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "add_special_tokens": False}, 400, "add_special_tokens=False"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "model='other'"),
        ("/v1/rerank", {"query": "a", "documents": []}, 400, "documents has 0 entries"),
        ("/v1/rerank", {"query": "a", "documents": ["b", LONG]}, 400, "documents[1] has 102 tokens"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, 400, "rank_fields"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 100}, 400, "cannot generate text"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, 400, "cannot generate text"),
        ("/generate", {"inputs": "a"}, 422, "cannot generate text"),
        ("/v2/models/ensemble/generate", {"text_input": "a", "max_tokens": 2}, 400, "cannot generate text"),
    ],
)
def test_bad_calls_are_refused_by_name(embedder, route, body, status, reason):
    reply = embedder.post(route, body)
    assert reply.status_code == status and reason in reply.text, reply.text


def test_models_that_give_no_embeddings_say_so(reranker, gpt2_server):
    assert "is a cross-encoder" in reranker.post("/v1/embeddings", {"input": "a"}).json()["error"]["message"]
    for route, body in ("/v1/embeddings", {"input": "a"}), ("/v1/rerank", {"query": "a", "documents": ["b"]}):
        reply = gpt2_server.post(route, body)
        assert reply.status_code == 400 and "gives no embeddings or scores" in reply.text


def test_a_client_that_hangs_up_leaves_nothing_running(reranker):
    body = json.dumps({"query": "a", "documents": ["b"] * 1000}).encode()
    before, (rank,) = reranker.metric("prompt_tokens_total"), reranker.ranks()
    rank.send_signal(signal.SIGSTOP)
    try:
        with reranker.connect(b"POST /v1/rerank HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)):
            # A later call of the same size is tokenized after it, so by this one's refusal the first is running.
            assert reranker.post("/v1/rerank", {"query": "a", "documents": ["b"] * 999 + [LONG]}).status_code == 400
        wait_until(lambda: reranker.metric("calls_total", protocol="retrieval", outcome="cancelled"))
    finally:
        rank.send_signal(signal.SIGCONT)
    reranker.wait_until_idle()
    assert reranker.metric("prompt_tokens_total") == before


@pytest.mark.slow
def test_a_decoder_without_a_head_embeds_with_a_named_adapter(tmp_path, tiny_adapters):
    (adapter, adapted), (folder, _) = tiny_adapters[0], save_decoder(tmp_path, has_head=False)
    with serve(folder, "--lora", f"tuned={adapter.path}") as server:
        (entry,) = server.post("/v1/embeddings", {"input": TEXTS[0], "model": "tuned"}).json()["data"]
    assert_close(
        entry["embedding"], hidden_states(adapted.get_base_model().model, tiny_tokenizer().encode(TEXTS[0]))[-1]
    )


def test_a_call_that_has_been_let_in_outlasts_a_full_queue(tmp_path):
    def post(count):
        return server.post("/v1/embeddings", {"input": ["a b"] * count})

    with serve(save_pooled(tmp_path, tiny_encoder(), pooling("mean")), "--max-queue-size", 8) as server:
        server.wait_until_ready()
        with ThreadPoolExecutor(1) as pool:
            large = pool.submit(post, 2000)
            wait_until(lambda: large.done() or server.metric("queued_requests") or server.metric("running_requests"))
            while not large.done():
                assert post(1).status_code in (200, 429)
        assert len(large.result().json()["data"]) == 2000
