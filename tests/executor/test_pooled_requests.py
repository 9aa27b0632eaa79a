"""Requests for embeddings through a real executor: their results, their refusals, and how they end."""

import os
import signal

import pytest
import torch

import tokenloom as tl

from helpers import assert_blocks_come_back, error_of, prompt_of, responses_of, results_of, run, spread
from pooled_models import MAX_LEN, assert_close, hidden_states, pooled, pooling, save_decoder, save_pooled, tiny_encoder

PROMPTS = [prompt_of(1 + 7 * i % MAX_LEN, i) for i in range(40)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_pooled(tmp_path_factory.mktemp("bert"), tiny_encoder(), pooling("cls"))


@pytest.fixture(scope="module")
def encoder(folder):
    with tl.Executor(folder, tl.ModelType.ENCODER_ONLY, tl.ExecutorConfig(max_num_tokens=MAX_LEN)) as executor:
        yield executor


def vectors(executor, ids):
    return [results_of(executor, each)[-1].pooled_output for each in ids]


def test_a_result_has_the_vector_and_on_request_the_hidden_states(encoder):
    expected = hidden_states(tiny_encoder(), PROMPTS[3])
    result = run(encoder, pooled(PROMPTS[3], streaming=True))
    assert result.is_final and result.output_token_ids == [[]] and result.encoder_output is None
    assert_close(result.pooled_output, expected[0])
    whole = run(encoder, tl.Request(PROMPTS[3], 1, output_config=tl.OutputConfig(return_encoder_output=True)))
    assert_close(whole.encoder_output, expected)
    assert whole.pooled_output == result.pooled_output
    assert_blocks_come_back(encoder)


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (tl.Request([1], 4), "cannot generate text, since it is an encoder"),
        (tl.Request([1], 4, pooling_config=tl.PoolingConfig()), "max_tokens=4 is for generating"),
        (pooled([1], output_config=tl.OutputConfig(return_log_probs=True)), "return_log_probs is for generating"),
        (pooled([1], num_return_sequences=2), "num_return_sequences=2"),
        (pooled([1], dimensions=49), "dimensions=49"),
        (pooled([1], use_activation=False), "use_activation=False"),
        (pooled([1], token_type_ids=[2]), "token_type_ids holds 2"),
        (pooled([1], token_type_ids=[0, 0]), "token_type_ids has 2 entries"),
        (pooled([1], num_skipped_tokens=1), "num_skipped_tokens=1"),
        (pooled([1], lora_config=tl.LoraConfig(1)), "lora_config"),
        (pooled([1] * (MAX_LEN + 1)), f"has {MAX_LEN + 1} tokens"),
        (pooled([101]), "input_token_ids holds 101"),
    ],
)
def test_a_bad_request_is_refused_by_name(encoder, sent, reason):
    assert reason in error_of(encoder, sent)


def test_a_plain_decoder_gives_no_embeddings(executor):
    assert "gives no embeddings or scores: it has no modules.json" in error_of(executor, pooled([1]))


def test_cancels_timeouts_and_a_dead_worker_change_no_other_vector(encoder):
    expected = vectors(encoder, encoder.enqueue_requests(map(pooled, PROMPTS)))
    os.kill(pid := encoder.worker_pids[0], signal.SIGSTOP)  # so that all are open when it dies
    try:
        ids = encoder.enqueue_requests(map(pooled, PROMPTS))
        cancelled, late = encoder.enqueue_requests([pooled([1]), pooled([1], allotted_time_ms=1)])
        encoder.cancel_request(cancelled)
        for request_id, reason in (cancelled, tl.FinishReason.CANCELLED), (late, tl.FinishReason.TIMED_OUT):
            (response,) = responses_of(encoder, request_id)
            assert (response.result.finish_reasons, response.result.pooled_output) == ([reason], None)
    finally:
        os.kill(pid, signal.SIGKILL)
    assert vectors(encoder, ids) == expected
    assert_blocks_come_back(encoder)


async def test_over_ipc(folder, tmp_path):
    sent = pooled(PROMPTS[3], token_type_ids=[1] * len(PROMPTS[3]), dimensions=9)
    async with (
        tl.AsyncExecutor(folder) as executor,
        tl.IpcServer(executor, tmp_path / "socket"),
        tl.IpcClient(tmp_path / "socket") as client,
    ):
        assert client.model_info == executor.model_info
        direct, remote = [[x.pooled_output async for x in each.stream(sent)] for each in (executor, client)]
    assert remote == direct and len(direct[0]) == 9


@pytest.mark.slow
@pytest.mark.parametrize(("tp_size", "pp_size"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("is_encoder", [True, False])
def test_over_ranks(folder, tmp_path, is_encoder, tp_size, pp_size):
    folder, model = (folder, tiny_encoder()) if is_encoder else save_decoder(tmp_path, has_head=False)
    with tl.Executor(folder, spread(tp_size, pp_size, max_num_tokens=MAX_LEN)) as executor:
        together = vectors(executor, executor.enqueue_requests(map(pooled, PROMPTS)))
        assert [run(executor, pooled(prompt)).pooled_output for prompt in PROMPTS] == together
    assert_close(together, torch.stack([hidden_states(model, prompt)[0 if is_encoder else -1] for prompt in PROMPTS]))
