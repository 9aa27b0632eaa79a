"""tritonclient against a real server: each upstream script's needs, and the rest of the protocol."""

import json
import queue
import re

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from helpers import DEADLINE_S, DISTILGPT2, reference_logits
from kserve_calls import EOS, column, connect, either_protocol, gpt_inputs, infer, is_final, prepared, stream
from servers import PROMPT, greedy, greedy_ids, serve, tokenizer

PROMPTS = [PROMPT, "Hello", "Data sources you can use to make a decision:", "Previous Chapter | Index"] * 2


def options(num_rows):
    """All that the scripts send."""
    counts = {"runtime_top_k": 1, "beam_width": 1, "start_id": 220, "end_id": EOS}
    factors = {
        "runtime_top_p": 0,
        "beam_search_diversity_rate": 0,
        "temperature": 1,
        "len_penalty": 1,
        "repetition_penalty": 1,
    }
    kinds = (
        (counts, np.uint32),
        (factors, np.float32),
        ({"random_seed": 0}, np.uint64),
        ({"is_return_log_probs": True}, bool),
    )
    return {name: column(value, dtype, num_rows) for values, dtype in kinds for name, value in values.items()}


def ensemble_inputs():
    """The first row's first word is banned, and the last row stops at its third."""
    banned, stop = tokenizer().decode(greedy_ids(PROMPTS[0], 1)), tokenizer().decode(greedy_ids(PROMPTS[7], 3)[1:])
    return {
        "INPUT_0": column(PROMPTS, object),
        "INPUT_1": column(24, np.uint32, 8),
        "INPUT_2": column([f"{banned.strip()},{banned}"] + [""] * 7, object),
        "INPUT_3": column([""] * 7 + [f'month,"{stop}"'], object),
    } | options(8)


def whole_row(prompt, count, width):
    ids = tokenizer().encode(prompt) + greedy_ids(prompt, 24)[:count]
    return ids + [EOS] * (width - len(ids))


@pytest.mark.parametrize(**either_protocol)
def test_health_metadata_and_config(gpt2_server, module):
    as_json = {} if module is tritonclient.http else {"as_json": True}
    with connect(gpt2_server, module) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ensemble", "1")
        assert not client.is_model_ready("nobody") and client.get_server_metadata(**as_json)["name"] == "tokenloom"
        first = client.get_model_metadata("fastertransformer", **as_json)["inputs"][0]
        assert (first["name"], first["datatype"], list(map(int, first["shape"]))) == ("input_ids", "UINT32", [-1, -1])
        config = client.get_model_config("tensorrt_llm_bls", **as_json)
        config = config.get("config", config)
        assert (config["input"][0]["data_type"], config["model_transaction_policy"]) == (
            "TYPE_STRING",
            {"decoupled": True},
        )
        with pytest.raises(InferenceServerException, match="unknown model") as error:
            client.get_model_metadata("nobody")
    assert error.value.status() in ("404", "StatusCode.NOT_FOUND")


def test_a_decoupled_ensemble_gives_24_cumulative_responses_though_a_row_stops(gpt2_server):
    results = stream(gpt2_server, ("ensemble", ensemble_inputs()))
    assert [(each.get_response().id, is_final(each)) for each in results] == [("1", False)] * 23 + [("1", True)]
    for step, result in enumerate(results, 1):
        texts, lengths = result.as_numpy("OUTPUT_0"), result.as_numpy("sequence_length")
        assert texts[1].decode() == tokenizer().decode(whole_row("Hello", step, 34))
        assert texts[7].decode() == tokenizer().decode(whole_row(PROMPTS[7], min(step, 3), 34))
        assert (texts.shape, lengths[1, 0], lengths[7, 0]) == ((8,), 10 + step, 10 + min(step, 3))
    assert not texts[0].decode().startswith(PROMPT + greedy(count=1)) and texts[4].decode().startswith(
        PROMPT + greedy()
    )
    assert result.as_numpy("output_ids") is None


def test_identity_test_and_issue_request_get_every_tensor_in_every_response(gpt2_server):
    results = stream(gpt2_server, ("fastertransformer", gpt_inputs(PROMPTS[:2], 24) | options(2)))
    assert len(results) == 24
    assert results[-1].as_numpy("output_ids").tolist() == [[whole_row(prompt, 24, 29)] for prompt in PROMPTS[:2]]
    ids = whole_row(PROMPT, 24, 29)
    expected = reference_logits(DISTILGPT2, ids).log_softmax(1)[range(4, 28), ids[5:]]
    for step, result in enumerate(results, 1):
        assert result.as_numpy("sequence_length").tolist() == [[5 + step]] * 2
        assert result.as_numpy("cum_log_probs")[0, 0] == pytest.approx(expected[:step].sum().item(), abs=1e-3)
    assert result.as_numpy("output_log_probs")[0, 0] == pytest.approx(expected.numpy(), abs=1e-3)


@pytest.mark.parametrize(**either_protocol)
def test_end_to_end_test_calls_the_four_models_in_turn_unary(gpt2_server, module):
    given = ensemble_inputs()
    names = {
        "QUERY": "INPUT_0",
        "REQUEST_OUTPUT_LEN": "INPUT_1",
        "BAD_WORDS_DICT": "INPUT_2",
        "STOP_WORDS_DICT": "INPUT_3",
    }
    before = infer(gpt2_server, "preprocessing", {name: given[source] for name, source in names.items()}, module)
    assert before.as_numpy("STOP_WORDS_IDS")[[0, 7]].tolist() == [
        [[0, 0, 0], [-1, -1, -1]],
        [[*tokenizer().encode("month"), *greedy_ids(PROMPTS[7], 3)[1:]], [1, 3, -1]],
    ]
    names = {"input_ids": "INPUT_ID", "input_lengths": "REQUEST_INPUT_LEN", "request_output_len": "REQUEST_OUTPUT_LEN"}
    names |= {"bad_words_list": "BAD_WORDS_IDS", "stop_words_list": "STOP_WORDS_IDS"}
    middle = infer(
        gpt2_server, "fastertransformer", {name: before.as_numpy(x) for name, x in names.items()} | options(8), module
    )
    onward = {"TOKENS_BATCH": middle.as_numpy("output_ids"), "sequence_length": middle.as_numpy("sequence_length")}
    texts = infer(gpt2_server, "postprocessing", onward, module).as_numpy("OUTPUT").tolist()
    assert texts == infer(gpt2_server, "ensemble", given, module).as_numpy("OUTPUT_0").tolist()
    assert texts[2].decode() == PROMPTS[2] + greedy(PROMPTS[2], 24)


def test_options_are_per_row(gpt2_server):
    prompts = [PROMPT, "Hello", "Hello", "Hello", PROMPT]
    given = gpt_inputs(prompts, 8) | {
        "request_output_len": column([8, 8, 8, 8, 3], np.uint32),
        "runtime_top_k": column([1, 50, 50, 0, 0], np.uint32),
        "runtime_top_p": column([0, 0, 0, 1.5, 0], np.float32),
        "temperature": column([1, 1.5, 1.5, 2, 1], np.float32),
        "random_seed": column([0, 1, 1, 2, 0], np.uint64),
    }
    rows = infer(gpt2_server, "fastertransformer", given).as_numpy("output_ids")[:, 0].tolist()
    assert (rows[0], rows[4]) == (whole_row(PROMPT, 8, 13), whole_row(PROMPT, 3, 13))
    assert rows[1] == rows[2] != rows[3]
    alone = infer(gpt2_server, "fastertransformer", {name: array[3:4] for name, array in given.items()})
    assert alone.as_numpy("output_ids")[0, 0].tolist() == rows[3]
    unseeded = gpt_inputs([PROMPT] * 10, 12) | {"runtime_top_k": column(50, np.uint32, 10)}
    assert len(np.unique(infer(gpt2_server, "fastertransformer", unseeded).as_numpy("output_ids"), axis=0)) == 10


def test_beams_requests_side_by_side_and_an_error_share_a_stream(gpt2_server):
    beams = gpt_inputs([PROMPT], 6) | {"beam_width": column(3, np.uint32, 1), "len_penalty": column(1, np.float32, 1)}
    replies = stream(
        gpt2_server, ("nobody", beams), ("fastertransformer", beams), ("fastertransformer", gpt_inputs(["Hi"], 2))
    )
    assert "unknown model" in str(replies[0])
    assert [each.get_response().id for each in replies[1:] if is_final(each)] == ["3", "2"] and len(replies) == 9
    unary = infer(gpt2_server, "fastertransformer", beams).as_numpy("output_ids")
    assert unary.shape == (1, 3, 11) and (unary == replies[-1].as_numpy("output_ids")).all()
    assert replies[-1].as_numpy("output_ids")[0, 0, 5:].tolist() == greedy_ids(PROMPT, 6, num_beams=3)


def test_cancelling_a_stream_frees_its_blocks(gpt2_server):
    replies, cancelled = queue.Queue(), gpt2_server.metric("calls_total", outcome="cancelled")
    with connect(gpt2_server, tritonclient.grpc) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        client.async_stream_infer("fastertransformer", prepared(tritonclient.grpc, gpt_inputs(PROMPTS, 1000)))
        replies.get(timeout=DEADLINE_S)
        client.stop_stream(cancel_requests=True)
    gpt2_server.wait_until_idle()
    assert gpt2_server.metric("calls_total", outcome="cancelled") == cancelled + 1


def test_json_tensors_and_typed_contents(gpt2_server):
    given, expected = gpt_inputs([PROMPT], 4), [[whole_row(PROMPT, 4, 9)]]
    with connect(gpt2_server, tritonclient.http) as client:
        wanted = [tritonclient.http.InferRequestedOutput("output_ids", binary_data=False)]
        inputs = prepared(tritonclient.http, given, binary_data=False)
        result = client.infer("fastertransformer", inputs, "1", wanted, request_id="mine")
    assert (result.as_numpy("output_ids").tolist(), result.as_numpy("sequence_length")) == (expected, None)
    assert result.get_response()["id"] == "mine"

    typed = [
        {"name": name, "datatype": "UINT32", "shape": x.shape, "contents": {"uint_contents": x.flat}}
        for name, x in given.items()
    ]
    with grpc.insecure_channel(gpt2_server.grpc) as channel:
        request = service_pb2.ModelInferRequest(model_name="fastertransformer", inputs=typed)
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, DEADLINE_S)
    assert tritonclient.grpc.InferResult(response).as_numpy("output_ids").tolist() == expected


@pytest.mark.parametrize("model", [pytest.param("ensemble", marks=pytest.mark.slow), "tensorrt_llm_bls"])
def test_tensorrt_llms_tensors(gpt2_server, model):
    """Its stock client sends temperature=1 with no top-k or top-p, and means greedy."""
    given = {"text_input": column([PROMPT, "Hello"], object), "max_tokens": column(12, np.int32, 2)}
    given |= {"temperature": column(1, np.float32, 2), "bad_words": column("", object, 2)}
    result = infer(gpt2_server, model, given, tritonclient.grpc)
    assert [text.decode() for text in result.as_numpy("text_output")] == [PROMPT + greedy(), "Hello" + greedy("Hello")]
    assert result.as_numpy("output_log_probs").shape == (2, 1, 12)
    deltas = stream(gpt2_server, (model, given | {"stream": column(True, bool, 2)}))
    assert [is_final(each) for each in deltas] == [False] * 23 + [True]
    mine = [each.as_numpy("text_output")[0].decode() for each in deltas if each.as_numpy("batch_index")[0][0] == 1]
    assert "".join(mine) == greedy("Hello")

    route, body = f"/v2/models/{model}/generate", {"text_input": PROMPT, "max_tokens": 12, "bad_words": "", "id": "7"}
    reply = gpt2_server.post(
        route, body | {"stop_words": ["\0", greedy(count=2)], "exclude_input_in_output": True}
    ).json()
    assert (reply["id"], reply["model_name"], reply["text_output"]) == ("7", model, greedy(count=2))
    events = re.findall(
        r"data: (.*)\n\n", gpt2_server.post(f"{route}_stream", body | {"parameters": {"stream": True}}).text
    )
    assert [json.loads(event)["text_output"] for event in events] == [
        tokenizer().decode(x) for x in greedy_ids(PROMPT, 12)
    ]
    assert gpt2_server.post(route, body | {"beam_width": 2}).json()["text_output"][0].startswith(PROMPT)
    assert len(set(gpt2_server.post(route, body | {"num_return_sequences": 3, "top_k": 50}).json()["text_output"])) == 3
    for bad in {"max_tokens": None}, {"max_tokens": 1.5}, {"top_p": 7}, {"end_id": 10**6}, {"stop_words": [1]}:
        reply = gpt2_server.post(f"{route}_stream", body | bad)
        assert reply.status_code == 400 and next(iter(bad)) in reply.json()["error"]


BAD = [
    {"input_lengths": None},
    {"surprise": column(1, np.uint32, 1)},
    {"input_ids": np.ones((1, 5), np.float32)},
    {"input_ids": np.ones((1, 5), np.int64)},
    {"input_ids": np.full((1, 5), 50257, np.uint32)},
    {"input_ids": np.full((1, 5), -5, np.int32)},
    {"input_lengths": column(6, np.uint32, 1)},
    {"input_lengths": column(5, np.uint32, 2)},
    {"request_output_len": column(0, np.uint32, 1)},
    {"request_output_len": column(2**32 - 1, np.uint32, 1)},
    {"temperature": column(np.nan, np.float32, 1)},
    {"runtime_top_p": column(np.inf, np.float32, 1)},
    {"repetition_penalty": column(0, np.float32, 1)},
    {"beam_width": column(17, np.uint32, 1)},
    {"beam_width": column(2**31, np.uint32, 1)},
    {"end_id": column(50257, np.uint32, 1)},
    {"stop_words_list": np.array([[[50257], [1]]], np.int32)},
    {"bad_words_list": np.array([[[5], [2]]], np.int32)},
    {"bad_words_list": np.array([[5]], np.int32)},
    {"bad_words_list": np.array([[[5] * 9000, [9000] + [-1] * 8999]], np.int32)},
]


@pytest.mark.parametrize(**either_protocol)
def test_bad_input_is_refused_by_name(gpt2_server, module):
    for change in BAD:
        given = {name: array for name, array in (gpt_inputs([PROMPT], 2) | change).items() if array is not None}
        with pytest.raises(InferenceServerException, match=next(iter(change))) as error:
            infer(gpt2_server, "fastertransformer", given, module)
        assert error.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    with pytest.raises(InferenceServerException, match=r"INPUT_0.*UTF-8"):
        infer(
            gpt2_server, "ensemble", {"INPUT_0": column([b"\xff"], object), "INPUT_1": column([1], np.uint32)}, module
        )


@pytest.mark.parametrize(
    ("tensor", "raw"),
    [
        ({"shape": [1, 2], "data": [1]}, b""),
        ({"shape": [-1, -1], "data": [1]}, b""),
        ({"shape": [0, 2**62], "data": []}, b""),
        ({"shape": [0, 1], "data": []}, b""),
        ({"shape": [], "data": [1]}, b""),
        ({"data": [-1]}, b""),
        ({"data": [[1], 2]}, b""),
        ({}, b""),
        ({"parameters": {"binary_data_size": 3}}, b"abc"),
        ({"parameters": {"binary_data_size": 4}, "datatype": "BYTES"}, b"\xff\xff\xff\x7f"),
    ],
)
def test_malformed_tensors(gpt2_server, tensor, raw):
    header = json.dumps({"inputs": [{"name": "TOKENS_BATCH", "datatype": "UINT32", "shape": [1, 1]} | tensor]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))}
    reply = gpt2_server.post("/v2/models/postprocessing/infer", data=header + raw, headers=headers)
    assert reply.status_code == 400 and "TOKENS_BATCH" in reply.json()["error"]


@pytest.mark.slow
def test_t5_through_every_protocol():
    model, prompts = (
        "google-t5/t5-small",
        ["translate English to German: The house is wonderful.", "translate English to French: Yes."],
    )
    expected = [greedy_ids(prompt, 16, model) for prompt in prompts]
    text = tokenizer(model).decode(expected[0], skip_special_tokens=True)
    with serve(model) as server:
        results = stream(server.wait_until_ready(), ("fastertransformer", gpt_inputs(prompts, 16, model)))
        assert len(results) == max(map(len, expected)) < 16
        assert results[-1].as_numpy("output_ids").tolist() == [[ids + [1] * (16 - len(ids))] for ids in expected]
        assert results[-1].as_numpy("sequence_length").tolist() == [[len(ids)] for ids in expected]
        assert server.post("/", {"inputs": prompts[0], "parameters": {}}).json() == [{"generated_text": text}]
        assert (
            server.post("/v1/completions", {"prompt": prompts[0], "temperature": 0}).json()["choices"][0]["text"]
            == text
        )
        assert (
            server.post("/v2/models/ensemble/generate", {"text_input": prompts[0], "max_tokens": 16}).json()[
                "text_output"
            ]
            == text
        )
