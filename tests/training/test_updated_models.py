"""Every kind of model takes a trainer's tensors, and is freed without a collection. The rank runs in this process."""

import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from msgspec.structs import replace

import tokenloom as tl
from tokenloom.executor.intake import Intake
from tokenloom.executor.updates import WeightUpdate
from tokenloom.messages.commands import Setup
from tokenloom.messages.control import CheckWeights, Sleep, WakeUp
from tokenloom.scheduler.scheduler import Scheduler
from tokenloom.storage import layout
from tokenloom.workers.distributed.process_group import ProcessGroup
from tokenloom.workers.holder import ModelHolder

from gguf_files import write_gguf
from helpers import Engine, prompt_of, request, run, tiny_model
from pooled_models import dense, pooled, pooling, save_decoder, save_pooled, tiny_encoder, vectors_alone
from retrained import retrained, saved
from selection import slow_except
from tiny_models import SIZES, WRAPPED
from variants import sample_request

QUANTIZED = Path(__file__).parents[1] / "models" / "quantized"


class Updated(Engine):
    """An engine that has started from one model, and has then been given other weights."""

    def __init__(self, model, source, **fields):
        config = tl.ExecutorConfig(**{"device": "cpu"} | fields)
        holder, update = ModelHolder(Setup(str(model), config), ProcessGroup(), lambda *_: None), WeightUpdate(source)
        update.complete(json.loads(holder.limits.outline.config), Path(model))
        identity, kernels = replace(holder.limits.identity, update=update.identity()), holder.runner.worker.kernels
        old = [weakref.ref(kernels), weakref.ref(holder.runner.worker._decoder.weights)]
        del kernels
        gc.disable()
        try:
            for asked in CheckWeights(identity, is_strict=not update.has_own_config), Sleep():
                holder.control(asked)
            assert [each() for each in old] == [None, None]
        finally:
            gc.enable()
        holder.control(WakeUp(identity))
        self.runner, self.scheduler = holder.runner, Scheduler(config, holder.limits)
        self._intake, self._num_added = Intake(config, holder.limits), 0


@pytest.mark.parametrize("family", slow_except([*SIZES, *WRAPPED], "mixtral", "t5"))
def test_each_family_takes_its_state_dict(family, tmp_path):
    old = saved(model := tiny_model(family), tmp_path / "old")
    new, sent = saved(model := retrained(model), tmp_path / "new"), sample_request(family)
    assert Updated(old, model.state_dict()).run(sent) == Engine(new).run(sent)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}, {"kernels": "reference"}, {"model_impl": "transformers"}],
    ids=str,
)
def test_wider_weights_are_narrowed_only_if_the_config_asks(fields, tmp_path):
    old, sent = saved(tiny_model().bfloat16(), tmp_path / "old"), request(prompt_of(21))
    expected = Engine(saved(retrained(), tmp_path / "new"), **fields).run(sent)
    assert Updated(old, retrained().state_dict(), **fields).run(sent) == expected


@pytest.mark.slow
def test_a_tied_head_follows_the_embedding_and_a_folder_brings_its_own_config(tmp_path):
    model, sent = tiny_model(tie_word_embeddings=True), request(prompt_of(21))
    old, new = saved(model, tmp_path / "old"), saved(retrained(model), tmp_path / "new")
    assert Updated(old, retrained(model).named_parameters()).run(sent) == Engine(new).run(sent)
    other = saved(tiny_model(tie_word_embeddings=True, rms_norm_eps=0.1), tmp_path / "other")
    assert Updated(old, other).run(sent) == Engine(other).run(sent) != Engine(old).run(sent)


@pytest.mark.slow
@pytest.mark.parametrize("num_labels", [None, 2])
def test_an_embedder_and_a_cross_encoder_take_updates(num_labels, tmp_path):
    modules = [] if num_labels else [pooling("mean"), dense(48, 8)]
    old = save_pooled(tmp_path / "old", model := tiny_encoder(num_labels=num_labels), *modules)
    new, sent = save_pooled(tmp_path / "new", retrained(model), *modules), [pooled(prompt_of(9))]
    found = vectors_alone(Updated(old, retrained(model).state_dict()), sent)
    assert found == vectors_alone(Engine(new), sent) != vectors_alone(Engine(old), sent)


def test_a_decoder_without_a_head_takes_updates(tmp_path):
    (old, model), sent = save_decoder(tmp_path / "old", has_head=False), [pooled(prompt_of(9))]
    new = save_pooled(tmp_path / "new", retrained(model), pooling("lasttoken"))
    found = vectors_alone(Updated(old, retrained(model).state_dict()), sent)
    assert found == vectors_alone(Engine(new), sent) != vectors_alone(Engine(old), sent)


@pytest.mark.slow
def test_an_update_of_a_gguf_model_inherits_no_file_from_beside_it(tmp_path):
    save_decoder(tmp_path / "original")
    model, sent = retrained(write_gguf(path := tmp_path / "original" / "model.gguf")), request(prompt_of(21))
    with tl.Executor(path) as executor:
        executor.update_weights(model.state_dict())
        assert executor.model_info.pooling is None
        result = run(executor, sent)
    assert (*result.output_token_ids, *result.log_probs) == Engine(saved(model, tmp_path / "new")).run(sent)


@pytest.mark.slow
def test_quantised_checkpoints_replace_each_other():
    old, new, sent = QUANTIZED / "gptq-4-64-asymmetric", QUANTIZED / "awq-64", request(prompt_of(21))
    assert Updated(old, new).run(sent) == Engine(new).run(sent) != Engine(old).run(sent)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq-64", "fp8-tensor", "modelopt-fp8"])
def test_a_quantised_model_takes_floats(name, tmp_path):
    config = layout.without_quantization(json.loads((QUANTIZED / name / "config.json").read_text()))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    sent = request(prompt_of(21))
    assert Updated(QUANTIZED / name, model.state_dict()).run(sent) == Engine(saved(model, tmp_path)).run(sent)


@pytest.mark.slow
def test_a_gguf_model_takes_floats(tmp_path):
    model, sent = retrained(write_gguf(tmp_path / "old.gguf")), request(prompt_of(21))
    expected = Engine(saved(model, tmp_path / "new")).run(sent)
    assert Updated(tmp_path / "old.gguf", model.state_dict()).run(sent) == expected


@pytest.mark.slow
@pytest.mark.gpu_or_simulated
def test_the_cuda_kernels_take_an_update_but_no_other_type(tmp_path):
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    fields = {
        "device": device,
        "kernels": "cuda",
        "max_num_tokens": 8,
        "kv_cache_config": tl.KvCacheConfig(max_tokens=64),
    }
    model, sent = tiny_model(num_hidden_layers=1, num_key_value_heads=1), request(prompt_of(3), 2)
    old, new = saved(model, tmp_path / "old"), saved(model := retrained(model), tmp_path / "new")
    assert Updated(old, model.state_dict(), **fields).run(sent) == Engine(new, **fields).run(sent)
    with pytest.raises(tl.ModelError, match=r'is float16, not float32\. Start the executor with dtype="float32"'):
        Updated(old, model.half().state_dict(), **fields)


def living_tensors():
    return {id(each): each for each in gc.get_objects() if type(each) is torch.Tensor}


def test_a_sleeping_rank_holds_no_tensor_and_no_part_of_the_checkpoint(tiny, tmp_path):
    """benchmarks/updates.py measures how much memory that gives back."""
    setup = Setup(saved(tiny_model(), tmp_path), tl.ExecutorConfig(device="cpu"))
    Engine(tiny)  # the first load imports modules that have constant tensors
    others = living_tensors()
    gc.disable()  # a rank does not collect either
    try:
        holder = ModelHolder(setup, ProcessGroup(), lambda *_: None)
        assert living_tensors().keys() - others.keys()
        holder.control(Sleep())
        assert [each.shape for key, each in living_tensors().items() if key not in others] == []
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()


@pytest.mark.gpu
def test_sleep_gives_a_gpu_its_memory_back_and_waking_captures_the_graphs_again(tmp_path):
    folder = saved(tiny_model(hidden_size=1536, intermediate_size=8192, num_hidden_layers=8), tmp_path)
    config = tl.ExecutorConfig(device="cuda", kv_cache_config=tl.KvCacheConfig(max_tokens=4096))
    at_first, holder = torch.cuda.memory_reserved(), ModelHolder(Setup(folder, config), ProcessGroup(), lambda *_: None)
    holder.control(Sleep())
    assert torch.cuda.memory_reserved() - at_first < Path(folder, "model.safetensors").stat().st_size / 10
    holder.control(WakeUp(holder.limits.identity))
    assert any(passes.has_graphs for passes in holder.runner.worker.graph_runners)
    holder.close()
