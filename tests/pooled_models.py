"""Tiny random encoders and embedding decoders, and what transformers makes of a text with them."""

import functools
import json
import string
from array import array
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import tokenloom as tl
from tokenloom.messages.events import Failed

from tiny_models import VOCAB, tiny_model

ENCODER = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 4}
MAX_LEN = 80
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, *".,:?"]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
TEXTS = ["A cat sat.", "what is the capital of France?", "", "b", "Paris is a city, and it lies on a river: the Seine."]


def tiny_encoder(family="bert", num_labels=None, **changes):
    """Returns an encoder, with a classifier if it has labels. Every parameter is random, and the same at each call."""
    sizes = ENCODER | {"vocab_size": VOCAB, "max_position_embeddings": MAX_LEN + 2 * (family != "bert")} | changes
    config = transformers.AutoConfig.for_model(family, num_labels=num_labels or 2, **sizes)
    kind = transformers.AutoModelForSequenceClassification if num_labels else transformers.AutoModel
    model, generator = kind.from_config(config, attn_implementation="eager").eval(), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(name.endswith("LayerNorm.weight")), 0.2, generator=generator)
    return model


@functools.cache
def tiny_tokenizer():
    """Returns a cased BERT tokenizer in which each letter is a token."""
    return transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}, do_lower_case=False)


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def save_pooled(folder, model, *modules, text=None, pipeline=None):
    """Saves a model with the tiny tokenizer. `modules` are (class, config, tensors...) of sentence-transformers."""
    model.save_pretrained(folder := Path(folder))
    tiny_tokenizer().save_pretrained(folder)
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for i, (kind, config, *tensors) in enumerate(modules, 1):
        listed.append({"idx": i, "name": str(i), "path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            write_json(folder / f"{i}_{kind}" / "config.json", config)
        if tensors:
            save_file(tensors[0], folder / f"{i}_{kind}" / "model.safetensors")
    files = {"modules": listed if modules else None, "sentence_bert_config": text}
    for name, value in (files | {"config_sentence_transformers": pipeline}).items():
        if value is not None:
            write_json(folder / f"{name}.json", value)
    return str(folder)


def pooling(mode, **config):
    return "Pooling", {"embedding_dimension": 48, "pooling_mode": mode} | config


def dense(num_inputs, num_outputs, **config):
    generator = torch.Generator().manual_seed(num_outputs)
    shapes = {"linear.weight": (num_outputs, num_inputs), "linear.bias": (num_outputs,)}
    tensors = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
    return "Dense", {"in_features": num_inputs, "out_features": num_outputs} | config, tensors


NORMALIZE = "Normalize", None


def save_decoder(folder, family="llama", has_head=True, **changes):
    """Saves a decoder that pools its last token, and returns the folder with the model without its head."""
    model = tiny_model(family, **changes)
    return save_pooled(folder, model if has_head else model.base_model, pooling("lasttoken")), model.base_model


@torch.no_grad()
def hidden_states(model, tokens, types=None):
    extras = {"token_type_ids": torch.tensor([types])} if types else {}
    return model(torch.tensor([tokens]), **extras).last_hidden_state[0]


@torch.no_grad()
def logits_of(model, tokens, types):
    return model(torch.tensor([tokens]), token_type_ids=torch.tensor([types])).logits[0]


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(actual), torch.as_tensor(expected), atol=tolerance, rtol=0)


def pooled(tokens, **options):
    """Returns a request for a vector. Each option goes to `PoolingConfig` if that has it, and else to the request."""
    own = {name: options.pop(name) for name in tl.PoolingConfig.__struct_fields__ if name in options}
    return tl.Request(tokens, 1, pooling_config=tl.PoolingConfig(**own), **options)


def vectors_of(engine, requests):
    """Runs requests together on an `Engine`, and returns each one's vector or its error."""
    ids = list(map(engine.add, requests))
    while engine.step():
        pass
    last = {event.request_id: event for event in engine.scheduler.events}
    return [last[i].message if isinstance(last[i], Failed) else array("f", last[i].output).tolist() for i in ids]


def vectors_alone(engine, requests):
    return [vectors_of(engine, [each])[0] for each in requests]
