"""Records what a release offers, into `samples/VERSION`, for `test_released.py` to hold later code to.

Run it once for each release, in that release's checkout:

    PYTHONPATH=. python tests/release/record_samples.py
"""

import base64
import inspect
import itertools
import json
import pickle
import pkgutil
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import msgspec
import numpy as np

import tokenloom as tl
from tokenloom.bindings.ipc import frames
from tokenloom.serving.kserve.routes import UNBUILT_PATHS

import wire
from instances import examples_of
from surface import describe_commands, describe_name, describe_value, tensorrt_llm_alias

SAMPLES = Path(__file__).parent / "samples" / tl.__version__
PUBLIC_MODULES = ["tokenloom", "tokenloom.bindings.executor", "tokenloom.bindings.executor.kv_cache"]
ENTRY_POINTS = [
    "tokenloom.bindings.cli:main",
    "tokenloom.bindings.djl:handle",
    "tokenloom.bindings.ipc.client:IpcClient",
    "tokenloom.bindings.ipc.server:IpcServer",
    "tokenloom.bindings.trl:Rollouts",
    "tokenloom.api.kv_events:hash_block",
    "tokenloom.api.kv_events:hash_salt",
]
CONSTRUCTED_BY_US = [  # so their constructors may change
    "tokenloom:GenerationResult",
    "tokenloom.bindings.executor.kv_cache:KVCacheEventManager",
    "tensorrt_llm:RequestOutput",
    "tensorrt_llm.runtime:ModelRunner",
    "tensorrt_llm.runtime:ModelRunnerCpp",
]
POOLING_FILES = {  # with which the model embeds too
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"word_embedding_dimension": 16, "pooling_mode_lasttoken": True},
}

MESSAGES = [{"role": "user", "content": "hello"}]
TGI_BODY = {"inputs": "hello", "parameters": {"max_new_tokens": 3, "details": True}}
OPENAI_BODY = {"model": "model", "max_tokens": 3, "temperature": 0}
TENSORS = [("text_input", "BYTES", "bytes_contents", "hello"), ("max_tokens", "INT32", "int_contents", 3)]
HTTP_BODIES = {  # by a pattern of the path; the first that matches counts
    "/v1/completions": OPENAI_BODY | {"prompt": "hello", "logprobs": 2},
    "/v1/chat/completions": OPENAI_BODY | {"messages": MESSAGES, "stream": True},
    "/v1/responses": OPENAI_BODY | {"input": "hello"},
    "/v1/messages.*": OPENAI_BODY | {"messages": MESSAGES},
    "/v1/embeddings": {"input": ["hello", "bye"], "dimensions": 4},
    ".*/rerank": {"query": "hello", "documents": ["bye", "hello"]},
    "/detokenize": {"tokens": [5, 6, 7]},
    "/v2/repository/index": {},
    "/v2/.*/infer": {"inputs": [{"name": n, "datatype": t, "shape": [1, 1], "data": [x]} for n, t, _, x in TENSORS]},
    "/v2/.*": {name: value for name, _, _, value in TENSORS},
    "/tokenize": {"inputs": "hello"},
    "/.*": TGI_BODY,
}
OTHER_HTTP_CALLS = {  # the other forms of some routes, each with a remark
    "POST /v1/completions streamed": HTTP_BODIES["/v1/completions"] | {"stream": True},
    "POST /v1/chat/completions whole": OPENAI_BODY | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1},
    "POST /v1/responses streamed": HTTP_BODIES["/v1/responses"] | {"stream": True},
    "POST /v1/messages streamed": HTTP_BODIES["/v1/messages.*"] | {"stream": True},
    "POST /tokenize of a prompt": {"prompt": "hello", "return_token_strs": True},
    "POST /tokenize of a chat": {"messages": MESSAGES},
    "GET /v2/models/tensorrt_llm/config": None,
    "POST /v2/models/tensorrt_llm/generate": {"input_ids": [5, 6], "request_output_len": 3},
}
KSERVE_MODEL = "tensorrt_llm_bls"
OTHER_KSERVE_CALLS = [  # a model, and the tensors of one of its forms
    ("preprocessing", {"QUERY": [["hello"]], "STOP_WORDS_DICT": [["ab,c"]], "REQUEST_OUTPUT_LEN": [[3]]}),
    ("postprocessing", {"TOKENS_BATCH": [[[5, 6, 7]]]}),
    ("ensemble", {"INPUT_0": [["hello"]], "INPUT_1": [[3]], "beam_width": [[2]]}),
    ("fastertransformer", {"input_ids": [[5, 6]], "input_lengths": [[2]], "request_output_len": [[3]]}),
    ("fastertransformer", {"INPUT_ID": [[[5, 6]]], "REQUEST_INPUT_LEN": [[2]], "REQUEST_OUTPUT_LEN": [[3]]}),
]
LIST_ROUTES = """
import json, pathlib, starlette.applications
def note_routes(app, *args, build=starlette.applications.Starlette.__init__, **kwargs):
    build(app, *args, **kwargs)
    routes = [f"{method} {route.path}" for route in app.routes for method in route.methods - {"HEAD"}]
    pathlib.Path("routes.json").write_text(json.dumps(routes))
starlette.applications.Starlette.__init__ = note_routes
"""

SUBMISSION = {"id": 1, "input_token_ids": [5, 6, 7], "max_tokens": 3}
SCORES = {"return_log_probs": True, "top_log_probs": 2, "return_prompt_log_probs": True}
IPC_CALLS = [
    {"type": "hello", "version": 1},
    {"type": "health"},
    {"type": "tokenizer"},
    *(
        {"type": "enqueue", "requests": [SUBMISSION | fields]}
        for fields in [
            {"output": SCORES},
            {"reply": "results", "guide": {"kind": "regex", "text": "[ab]+"}},
            {"reply": "final", "sampling": {"beam_width": 2}, "output": SCORES | {"return_perf_metrics": True}},
            {"input_token_ids": [9999]},
            {"max_tokens": 0},
            {"reply": "results", "incremental": True, "output": SCORES},
            {"embedding_bias": {9: 100.0}},
            {"reply": "final", "max_tokens": 1, "pooling": {"dimensions": 4}},
        ]
    ),
    {"type": "cancel", "id": 1},
    {"type": "stats"},
    {"type": "subscribe"},  # the last, since the events that follow it are not read
]
BATCH_LINES = [
    "hello",
    {"prompt": "hello", "max_tokens": 2, "logprobs": 1, "prompt_logprobs": 1, "tag": "kept as it is"},
    {"messages": MESSAGES, "beam_width": 2, "n": 2},
    {"prompt": "hello", "guided_regex": "ab?"},
    {"prompt": "hello", "top_p": 7},
    {"neither": "prompt nor messages"},
]
OPENAI_CALLS = [
    *(
        {"custom_id": url, "method": "POST", "url": url, "body": HTTP_BODIES[url]}
        for url in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings")
    ),
    {"custom_id": "bad body", "url": "/v1/completions", "body": {"prompt": "hello", "top_p": 7}},
    {"custom_id": "bad url", "url": "/v1/other", "body": {}},
]
BATCH_FILES = {  # by name, in each format
    "lines.jsonl": "".join(json.dumps(line) + "\n" for line in BATCH_LINES),
    "array.json": json.dumps(BATCH_LINES[:2]),
    "commas.csv": 'id,Prompt,Max Tokens,stop\n007,"hello, you",2.0,"[""z""]"\n8,bye,NaN,\n9,bye,many,\n',
    "tabs.tsv": "prompt\tmax_tokens\nhello\t2\n",
    "plain.txt": "hello\n\nbye\n",
    "openai.jsonl": "".join(json.dumps(call) + "\n" for call in OPENAI_CALLS),
}


def carry_model_over(last_release):
    """Copies the samples' model, a random Llama of a few kilobytes with a token for each letter.

    A release may add files to it and must change none, since the tests replay all samples on the newest copy.
    """
    folder = shutil.copytree(last_release / "model", SAMPLES / "model")
    for name, content in POOLING_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def public_names():
    """Returns each public name as `module:name`."""
    exported = [f"{module}:{name}" for module in PUBLIC_MODULES for name in import_module(module).__all__]
    kinds = [name for name, x in vars(frames).items() if inspect.isclass(x) and x.__module__ == frames.__name__]
    abstract = "Frame", "CallFrame"
    aliased = [module for name, module in sys.modules.items() if name.partition(".")[0] == "tensorrt_llm"]
    mirrored = [
        f"{module.__name__}:{name}"
        for module in aliased
        for name, value in vars(module).items()
        if not (name.startswith("__") or inspect.ismodule(value))
    ]
    return exported + ENTRY_POINTS + [f"{frames.__name__}:{x}" for x in kinds if x not in abstract] + mirrored


def results_of_a_run(model):
    """Yields what real runs return, which holds classes that no module exports."""
    asked = {"return_context_logits": True, "return_generation_logits": True, "return_perf_metrics": True} | SCORES
    cache = tl.KvCacheConfig(max_tokens=64, event_buffer_max_size=9)
    with tl.LLM(model, kv_cache_config=cache, request_stats_max_iterations=1, iter_stats_max_iterations=1) as llm:
        executor = llm.executor
        for name, request in {
            "logits": tl.Request([5, 6], 2, output_config=tl.OutputConfig(**asked), client_id=7),
            "streamed logits": tl.Request([5, 6], 2, True, output_config=tl.OutputConfig(**asked)),
            "streamed tokens": tl.Request([5, 6], 2, True),
            "beams": tl.Request([5, 6], 2, False, tl.SamplingConfig(2), tl.OutputConfig(True)),
            "an end token": tl.Request([5, 6], 2, end_id=list(range(28))),
            "a refusal": tl.Request([9999], 2),
        }.items():
            request_id, responses = executor.enqueue_request(request), []
            while not (responses and responses[-1].is_last):
                responses += executor.await_responses(request_id)
            yield f"responses with {name}", responses
            if name == "logits":
                assert responses[0].result.context_logits is not None
                yield "a result whose logits have been read", responses[0].result
        yield "iteration stats", executor.get_latest_iteration_stats()
        yield "request stats", executor.get_latest_request_stats()
        yield "cache events", executor.get_kv_cache_event_manager().get_latest_events(0)
        yield "model info", msgspec.structs.replace(executor.model_info, name="model")  # it held a temporary path
        params = tl.SamplingParams(max_tokens=2, temperature=0, logprobs=1, prompt_logprobs=1)
        yield "outputs", (result := llm.generate("hi", params)).outputs
        yield "prompt logprobs", result.prompt_logprobs
        yield "streamed outputs", next(iter(llm.generate_async("hi", params, streaming=True))).outputs
        yield "a chat's outputs", llm.chat(MESSAGES, params).outputs
        request_id = executor.enqueue_request(tl.Request([5, 6], 1, pooling_config=tl.PoolingConfig()))
        yield "responses with an embedding", executor.await_responses(request_id)


def to_pickle(value):
    return base64.b64encode(pickle.dumps(value)).decode()


def to_frame(message):
    body = msgspec.msgpack.encode(message)
    return struct.pack(">I", len(body)) + body


def record_names_and_pickles(model):
    names, found = {}, {}  # `found` has each class's first name, since most have two
    for name in public_names():
        value = pkgutil.resolve_name(name)
        first = found.setdefault(value, name) if inspect.isclass(value) else name
        names[name] = describe_name(value) if first == name else {"same_as": first}
    for name in CONSTRUCTED_BY_US:
        names[name] = {"members": names[name]["members"]}
    write("names", names)
    write("class_pickles", {name: to_pickle(kind) for kind, name in found.items()})

    kinds = [*found, tl.KvCacheRetentionConfig.TokenRangeRetentionConfig]
    kinds += [tl.GuidedDecodingParams.GuideType, tl.GuidedDecodingConfig.GuidedDecodingBackend]
    examples = {f"{kind.__module__}:{kind.__name__}": examples_of(kind) for kind in kinds}
    print("Not data, so not pickled:", *(name for name, values in examples.items() if not values))
    pickles = {}
    for name, value in itertools.chain(examples.items(), results_of_a_run(model)):
        if value:  # pickled first, since describing a result reads its logits
            data = to_pickle(value)
            pickles[name] = {"pickle": data, "value": describe_value(pickle.loads(base64.b64decode(data)))}
    write("pickles", pickles)
    kinds = [kind for kind in found if kind.__module__ == frames.__name__]
    write("frames", {kind.__name__: to_frame(examples_of(kind)[0]).hex() for kind in kinds})


def record_server(folder):
    with wire.serving(folder, LIST_ROUTES + wire.MAIN) as addresses:
        bodies = {}
        for pattern in json.loads((folder / "routes.json").read_text()):
            if pattern.split()[1] in UNBUILT_PATHS:  # these only refuse, and a later release may build them
                continue
            model = KSERVE_MODEL if " /v2/" in pattern else "model"
            route = re.sub(r"\{.*?\}", model, re.sub(r"\{\w*version\}", "1", pattern))
            bodies[route] = next((x for path, x in HTTP_BODIES.items() if re.fullmatch(f"POST {path}", route)), None)
        for model, tensors in OTHER_KSERVE_CALLS:
            bodies[f"GET /v2/models/{model}/config"] = None
            inputs = [_to_tensor(name, np.array(data)) for name, data in tensors.items()]
            bodies[f"POST /v2/models/{model}/infer with {inputs[0]['name']}"] = {"inputs": inputs}
        replies = {}
        for route, body in (bodies | OTHER_HTTP_CALLS).items():
            if body and body.items() >= OPENAI_BODY.items():  # so that `cached_tokens` owes nothing to other calls
                body = body | {"cache_salt": f"{tl.__version__} {route}"}
            replies[route] = {"sent": body, "reply": wire.call_http(addresses, route, body)}
            assert replies[route]["reply"]["status"] == 200, replies[route]
        write("http", replies)

        inputs = [
            {"name": n, "datatype": t, "shape": [1, 1], "contents": {key: [_to_protobuf(x)]}}
            for n, t, key, x in TENSORS
        ]
        replies = {}
        for name in wire.GRPC_METHODS:
            fields = {"model_name": KSERVE_MODEL, "inputs": inputs} if "Infer" in name else {"name": KSERVE_MODEL}
            if (reply := wire.call_grpc(addresses, name, fields)) != "UNIMPLEMENTED":
                replies[name] = {"sent": fields, "reply": reply}
        write("grpc", replies)

        calls = list(map(to_frame, IPC_CALLS))
        exchanges = enumerate(zip(calls, wire.call_ipc(addresses, calls), strict=True))
        write("ipc", {f"call {i}": {"sent": call.hex(), "reply": reply} for i, (call, reply) in exchanges})


def _to_tensor(name, array):
    datatype = "UINT32" if array.dtype == int else "BYTES"
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist()}


def _to_protobuf(value):
    return base64.b64encode(value.encode()).decode() if isinstance(value, str) else value


def record_batches():
    (SAMPLES / "batches").mkdir()
    for name, text in BATCH_FILES.items():
        (given := SAMPLES / "batches" / name).write_text(text)
        flags = ["--input", given, "--output", output := wire.answers_to(given), *wire.BATCH_FLAGS]
        command = [sys.executable, "-c", wire.MAIN, "generate", "model", *flags]
        done = subprocess.run(command, cwd=SAMPLES, capture_output=True, text=True, timeout=wire.DEADLINE_S)
        assert " answered, " in done.stderr and output.read_text(), done.stderr


def write(name, entries):
    """Writes JSON with one entry a line, which keeps it both small and searchable."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (SAMPLES / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    print(f"Recording {Path(tl.__file__).parent} into {SAMPLES}")
    last_release = wire.releases()[-1]
    SAMPLES.mkdir()  # a release's samples are never rewritten
    carry_model_over(last_release)
    with tempfile.TemporaryDirectory() as folder:  # so that no sample holds the path of a checkout
        with tensorrt_llm_alias():
            record_names_and_pickles(shutil.copytree(SAMPLES / "model", Path(folder) / "model"))
        record_server(Path(folder))
    record_batches()
    write("commands", describe_commands())


if __name__ == "__main__":
    main()
