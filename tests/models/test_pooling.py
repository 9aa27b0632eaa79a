"""Encoders and pooled decoders against transformers, and the files of sentence-transformers that shape them."""

import random
import shutil
from array import array
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

import tokenloom as tl
from tokenloom.messages.events import Pooled
from tokenloom.models.families import ENCODERS
from tokenloom.storage.identity import find_again, pin
from tokenloom.storage.layout import ENCODER_TYPES

from helpers import Engine, prompt_of, request, tiny_model
from mock_hub import NAME, serving_hub
from pooled_models import (
    MAX_LEN,
    NORMALIZE,
    assert_close,
    dense,
    hidden_states,
    logits_of,
    pooled,
    pooling,
    save_decoder,
    save_pooled,
    tiny_encoder,
    vectors_alone,
    vectors_of,
    write_json,
)
from selection import slow_except

PROMPTS = [prompt_of(length) for length in (1, 17, MAX_LEN, 2, 33, 16)]


@pytest.fixture(scope="module")
def bert():
    return tiny_encoder()


@pytest.fixture(scope="module")
def mean(bert, tmp_path_factory):
    return save_pooled(tmp_path_factory.mktemp("mean"), bert, pooling("mean"), NORMALIZE)


@pytest.mark.parametrize("family", ENCODER_TYPES)
def test_an_encoder_without_a_config_takes_the_mean(family, tmp_path):
    assert family in ENCODERS and f"`{family}`" in (Path(__file__).parents[2] / "docs" / "embeddings.md").read_text()
    engine = Engine(save_pooled(tmp_path, model := tiny_encoder(family)))
    info = engine.runner.limits.model
    assert (info.model_type, info.max_seq_len, info.can_generate) == (tl.ModelType.ENCODER_ONLY, MAX_LEN, False)
    prompts = [*PROMPTS, [0, 7, 1, 1, 9, 2]]  # RoBERTa does not count the padding token among its positions
    expected = [hidden_states(model, prompt).mean(0) for prompt in prompts]
    assert_close(vectors_of(engine, map(pooled, prompts)), torch.stack(expected))


@pytest.mark.parametrize(("family", "num_labels"), [("bert", 1), ("xlm-roberta", 1), ("roberta", 3)])
def test_a_cross_encoder_scores_pairs_with_their_token_types(family, num_labels, tmp_path):
    engine = Engine(save_pooled(tmp_path, model := tiny_encoder(family, num_labels)))
    pairs = [(prompt, [int(i > len(prompt) // 3) for i in range(len(prompt))]) for prompt in PROMPTS]
    logits = torch.stack([logits_of(model, *pair) for pair in pairs])
    requests = [pooled(tokens, token_type_ids=types) for tokens, types in pairs]
    assert_close(together := vectors_of(engine, requests), logits.sigmoid() if num_labels == 1 else logits)
    assert vectors_alone(engine, requests) == together  # of which the shortest take no tail
    assert_close(vectors_of(engine, [pooled(x, token_type_ids=y, use_activation=False) for x, y in pairs]), logits)


@pytest.mark.parametrize("num_skipped", [0, 3])
def test_every_pooling_mode(bert, tmp_path, num_skipped):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    rows, weights = hidden_states(bert, PROMPTS[1])[num_skipped:], torch.arange(num_skipped + 1.0, 18)
    expected = (
        rows[-1],
        rows[0],
        rows.amax(0),
        rows.mean(0),
        rows.sum(0) / len(rows) ** 0.5,
        weights @ rows / weights.sum(),
    )
    for i, (mode, vector) in enumerate([(modes, torch.cat(expected)), ("lasttoken", rows[-1]), ("cls", rows[0])]):
        engine = Engine(save_pooled(tmp_path / str(i), bert, pooling(mode)))
        assert_close(vectors_of(engine, [pooled(PROMPTS[1], num_skipped_tokens=num_skipped)])[0], vector)


def test_older_switches_dense_layers_and_dimensions(bert, tmp_path):
    switches = "Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    first, second = dense(96, 20), dense(20, 12, bias=False, activation_function="torch.nn.modules.linear.Identity")
    engine = Engine(save_pooled(tmp_path, bert, switches, first, NORMALIZE, second, NORMALIZE))
    rows = hidden_states(bert, PROMPTS[1])
    inner = (first[2]["linear.weight"] @ torch.cat([rows[0], rows.mean(0)]) + first[2]["linear.bias"]).tanh()
    raw = second[2]["linear.weight"] @ normalize(inner, dim=0)
    options = [{}, {"normalize": False}, {"dimensions": 5}]
    vectors = vectors_of(engine, [pooled(PROMPTS[1], **each) for each in options])
    for vector, expected in zip(vectors, [normalize(raw, dim=0), raw, normalize(raw[:5], dim=0)], strict=True):
        assert_close(vector, expected)


def test_norms_under_their_older_names(bert, mean, tmp_path):
    shutil.copytree(mean, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors").items()
    renamed = {
        f"bert.{k}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for k, x in tensors
    }
    (tmp_path / "model.safetensors").unlink()
    save_file(renamed, tmp_path / "model.safetensors")
    assert_close(
        vectors_of(Engine(tmp_path), [pooled([5, 6])])[0], normalize(hidden_states(bert, [5, 6]).mean(0), dim=0)
    )


@pytest.mark.parametrize("quantization", slow_except([None, "int8", "int4"], None))
def test_the_same_bits_in_any_batch(mean, quantization):
    requests = list(map(pooled, PROMPTS * 2))
    alone = vectors_alone(engine := Engine(mean, quantization=quantization, num_threads=1), requests)
    assert vectors_of(engine, requests) == alone and engine.scheduler.cache.stats().reused_blocks == 0
    cramped = {"max_num_tokens": MAX_LEN, "kv_cache_config": tl.KvCacheConfig(max_tokens=MAX_LEN), "num_threads": 3}
    assert vectors_of(Engine(mean, quantization=quantization, **cramped), requests[::-1]) == alone[::-1]
    exact = vectors_of(Engine(mean, kernels="reference"), requests)
    assert_close(alone, exact, {None: 1e-4, "int8": 0.02, "int4": 0.2}[quantization])


def test_an_encoder_keeps_one_layer_of_keys_and_takes_no_text_that_outgrows_a_step(mean):
    engine = Engine(mean, max_num_tokens=20)
    assert len(engine.runner.worker.pool.keys) == 1
    with pytest.raises(tl.RequestError, match="input_token_ids has 21 tokens, and this model takes 20"):
        engine.add(pooled(prompt_of(21)))


@pytest.mark.parametrize(
    "family", slow_except(["llama", "granite", "gemma3_text", "opt", "lfm2", "qwen3_moe"], "granite")
)
def test_a_decoder_pools_its_last_token_chunked_reused_and_beside_generation(family, tmp_path):
    changes = {"granite": {"logits_scaling": 4.0}, "gemma3_text": {"sliding_window": 8}}.get(family, {})
    folder, model = save_decoder(tmp_path, family, **changes)
    requests, sampled = list(map(pooled, PROMPTS)), request(PROMPTS[1], 6, top_k=9, seed=1)
    plain = Engine(folder, kv_cache_config=tl.KvCacheConfig(enable_block_reuse=False))
    alone = vectors_alone(plain, requests)
    assert_close(alone, torch.stack([hidden_states(model, prompt)[-1] for prompt in PROMPTS]))

    engine = Engine(folder, max_num_tokens=24, prompt_lookup_tokens=3, draft_model=folder)
    generating = engine.add(sampled)
    assert vectors_of(engine, requests) == alone and engine.finish(generating) == plain.run(sampled)
    assert vectors_of(engine, requests) == alone and engine.scheduler.cache.stats().reused_blocks > 0


@pytest.mark.slow
@pytest.mark.parametrize("policy", tl.CapacitySchedulerPolicy)
@pytest.mark.parametrize("is_encoder", [True, False])
def test_pauses_and_cancels_in_a_small_pool_change_no_bits(mean, tmp_path, is_encoder, policy):
    folder, rng = mean if is_encoder else save_decoder(tmp_path)[0], random.Random(0)
    prompts = [prompt_of(MAX_LEN, rng.randrange(3))[: rng.randint(1, MAX_LEN)] for _ in range(150)]
    expected = vectors_alone(Engine(folder), map(pooled, prompts))
    cramped = {"kv_cache_config": tl.KvCacheConfig(max_tokens=128), "max_num_tokens": MAX_LEN if is_encoder else 24}
    engine, kept = Engine(folder, scheduler_config=tl.SchedulerConfig(policy), max_batch_size=5, **cramped), {}
    for prompt, vector in zip(prompts, expected, strict=True):
        kept[request_id := engine.add(pooled(prompt, priority=rng.random()))] = vector
        if not is_encoder and rng.random() < 0.3:
            engine.add(request(prompt[:30], 40))
        for _ in range(rng.randrange(3)):
            engine.step()
        if rng.random() < 0.1:
            engine.scheduler.cancel(request_id)
            del kept[request_id]
    vectors_of(engine, [])
    outputs = {
        each.request_id: array("f", each.output).tolist()
        for each in engine.scheduler.events
        if isinstance(each, Pooled)
    }
    assert {each: outputs[each] for each in kept} == kept and engine.scheduler.cache.stats().used_num_blocks == 0


def test_a_decoder_pools_with_an_adapter(tmp_path, tiny_adapters):
    engine, (adapter, adapted) = Engine(save_decoder(tmp_path)[0]), tiny_adapters[0]
    plain, changed = vectors_of(engine, [pooled(PROMPTS[4]), pooled(PROMPTS[4], lora_config=adapter)])
    assert_close(changed, hidden_states(adapted.get_base_model().model, PROMPTS[4])[-1])
    assert plain != changed


def test_a_decoder_without_its_head_only_embeds(tmp_path):
    folder, model = save_decoder(tmp_path, has_head=False, max_position_embeddings=MAX_LEN)
    assert_close(vectors_of(engine := Engine(folder), [pooled(PROMPTS[2])])[0], hidden_states(model, PROMPTS[2])[-1])
    with pytest.raises(tl.InvalidRequestError, match="cannot generate text, since it has no lm_head"):
        engine.add(request([1]))


def test_a_decoder_whose_pooling_is_not_built_still_generates(tmp_path):
    engine = Engine(save_pooled(tmp_path, tiny_model(), pooling("mean")))
    assert len(engine.run(request([1], 2))[0]) == 2
    with pytest.raises(tl.InvalidRequestError, match="pooling_mode=mean, and a decoder supports only lasttoken"):
        engine.add(pooled([1]))


def test_hidden_states_that_are_not_a_number_fail_only_their_request(tmp_path):
    model = tiny_encoder()
    model.embeddings.word_embeddings.weight.data[2] = torch.nan
    engine = Engine(save_pooled(tmp_path, model))
    bad, good = vectors_of(engine, [pooled([5, 2, 5]), pooled(PROMPTS[1])])
    assert bad == "The hidden states are not a number (NaN)" and vectors_of(engine, [pooled(PROMPTS[1])]) == [good]


def modules(*kinds, first=""):
    paths = first, *(f"{i}_{kind}" for i, kind in enumerate(kinds[1:], 1))
    return [{"path": path, "type": f"sentence_transformers.models.{x}"} for path, x in zip(paths, kinds, strict=True)]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("modules.json", modules("Transformer", "Pooling", "LayerNorm"), "has sentence_transformers.models.LayerNorm"),
        ("modules.json", modules("Transformer", "CNN"), "CNN after the Transformer"),
        ("modules.json", modules("Transformer", "Pooling", first="0_BERT"), "in '0_BERT'"),
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "does not exist: 2_Dense/config.json"),
        ("modules.json", {}, "modules.json has a setting that is not supported"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median'.*pooling_mode"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length=32"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name='x'"),
    ],
)
def test_a_setting_that_is_not_built_is_refused_by_name(mean, tmp_path, name, content, reason):
    shutil.copytree(mean, tmp_path, dirs_exist_ok=True)
    write_json(tmp_path / name, content)
    with pytest.raises(tl.ModelError, match=reason):
        Engine(tmp_path)


def test_what_does_not_go_with_an_encoder_is_refused_by_name(mean, tiny, tmp_path):
    with pytest.raises(tl.ModelError, match="position_embedding_type='relative_key'"):
        Engine(save_pooled(tmp_path, tiny_encoder(position_embedding_type="relative_key")))
    with pytest.raises(tl.InvalidArgumentError, match="max_attention_window=8"):
        Engine(mean, kv_cache_config=tl.KvCacheConfig(max_attention_window=8))
    for target, draft in (mean, tiny), (tiny, mean):
        with pytest.raises(tl.ModelError, match=r"draft_model=.*can neither draft nor be drafted for"):
            Engine(target, draft_model=draft)


def test_the_pooling_is_part_of_the_identity(mean, tmp_path):
    shutil.copytree(mean, tmp_path, dirs_exist_ok=True)
    identity = pin(str(tmp_path), None, print)
    write_json(tmp_path / "1_Pooling" / "config.json", {"pooling_mode": "cls"})
    with pytest.raises(tl.ModelError, match=r"1_Pooling/config\.json has changed"):
        find_again(identity)


@pytest.mark.parametrize("has_weights", [False, True], ids=["empty cache", "filled by transformers"])
def test_the_hub_gives_the_pooling_once(bert, tmp_path, monkeypatch, has_weights):
    folder = save_pooled(tmp_path / "model", bert, pooling("cls"), dense(48, 7))
    expected = vectors_of(Engine(folder), [pooled(PROMPTS[1])])
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.commit(folder, **{"2_Dense/pytorch_model.bin": b"unused"})
        if has_weights:
            for name in "config.json", "model.safetensors":
                huggingface_hub.hf_hub_download(NAME, name)
            hub.go_down()
            with pytest.raises(tl.ModelError, match=r"whether acme/tiny has a modules\.json"):
                Engine(NAME)
            hub.is_down = False
        assert vectors_of(Engine(NAME), [pooled(PROMPTS[1])]) == expected
        hub.go_down()
        assert vectors_of(Engine(NAME), [pooled(PROMPTS[1])]) == expected and hub.requests == []
        assert "2_Dense/pytorch_model.bin" not in hub.downloads
