"""Triton's calls about the server itself: the index, the statistics, and those that are refused."""

import time

import pytest
import tritonclient.http
from tritonclient.utils import InferenceServerException

from kserve_calls import connect, either_protocol, gpt_inputs, infer

MODELS = ["ensemble", "fastertransformer", "postprocessing", "preprocessing", "tensorrt_llm", "tensorrt_llm_bls"]
PHASES = "compute_input", "compute_infer", "compute_output"


def statistics(client, *model):
    is_http = isinstance(client, tritonclient.http.InferenceServerClient)
    return client.get_inference_statistics(*model, **{} if is_http else {"as_json": True})["model_stats"]


def figure(stats, *path):
    """Returns a number of the statistics. In protobuf's JSON it is a string, and is left out if it is 0."""
    for key in path:
        stats = stats.get(key, {})
    return int(stats or 0)


@pytest.mark.parametrize(**either_protocol)
def test_the_repository_index_lists_every_model_as_ready(gpt2_server, module):
    with connect(gpt2_server, module) as client:
        is_http = module is tritonclient.http
        index = client.get_model_repository_index() if is_http else client.get_model_repository_index(as_json=True)
        assert all(client.is_model_ready(name) for name in MODELS)
    assert (index if is_http else index["models"]) == [{"name": x, "version": "1", "state": "READY"} for x in MODELS]


@pytest.mark.parametrize(**either_protocol)
def test_statistics_count_and_time_a_models_calls_over_both_protocols(gpt2_server, module):
    with connect(gpt2_server, module) as client:
        (before,), others = statistics(client, "tensorrt_llm"), statistics(client, "ensemble", "1")
        started_ns = time.time_ns()
        for each in either_protocol["argvalues"]:
            infer(gpt2_server, "tensorrt_llm", gpt_inputs(["a", "b", "c"], 1), each)
        with pytest.raises(InferenceServerException, match="request_output_len"):
            infer(gpt2_server, "tensorrt_llm", gpt_inputs(["a"], 0), module)
        ended_ns, after = time.time_ns(), {each["name"]: each for each in statistics(client)}
        with pytest.raises(InferenceServerException, match="unknown model"):
            statistics(client, "nobody")

    def growth(*path):
        return figure(after["tensorrt_llm"], *path) - figure(before, *path)

    assert list(after) == MODELS and [after["ensemble"]] == others
    assert (growth("inference_count"), growth("execution_count")) == (6, 2)
    assert [growth("inference_stats", name, "count") for name in ("success", "fail", *PHASES)] == [2, 1, 2, 2, 2]
    phases_ns = [growth("inference_stats", name, "ns") for name in PHASES]
    assert 0 < min(phases_ns) < sum(phases_ns) <= growth("inference_stats", "success", "ns") < ended_ns - started_ns
    assert started_ns // 10**6 <= figure(after["tensorrt_llm"], "last_inference") <= ended_ns // 10**6
    assert 3 in [figure(each, "batch_size") for each in after["tensorrt_llm"]["batch_stats"]]


@pytest.mark.parametrize(**either_protocol)
def test_the_other_calls_are_refused_with_a_reason(gpt2_server, module):
    with connect(gpt2_server, module) as client:
        for method, *arguments in [
            (client.load_model, "ensemble"),
            (client.unload_model, "ensemble"),
            (client.get_trace_settings,),
            (client.update_trace_settings, "ensemble", {"trace_rate": "1"}),
            (client.get_log_settings,),
            (client.update_log_settings, {"log_info": True}),
            (client.get_system_shared_memory_status,),
            (client.register_system_shared_memory, "region", "key", 8),
            (client.unregister_system_shared_memory,),
            (client.get_cuda_shared_memory_status, "region"),
            (client.unregister_cuda_shared_memory,),
        ]:
            with pytest.raises(InferenceServerException, match="is not supported: Tokenloom does not") as error:
                method(*arguments)
            assert error.value.status() in ("400", "StatusCode.UNIMPLEMENTED")
