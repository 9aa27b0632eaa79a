"""A one-layer model whose weights make it say given replies, so that a real server can be tested on any of them.

Each attention head copies the token at one distance back, as bits. Each neuron of the MLP knows one run of tokens, and
writes the bits of the token that follows it. After a run that no neuron knows, the model ends its reply.
"""

import tokenizers
import torch
import transformers

EOS = "<|im_end|>"
# As in the models' own tokenizers, some tags are special tokens and some are ordinary ones.
SPECIAL_TAGS = [
    *("<|im_start|>", "<|python_tag|>", "<|start_header_id|>", "<|end_header_id|>", "<|observation|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"),
]
PLAIN_TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
NUM_BITS, NUM_HEADS, HEAD_SIZE, ROPE_BASE = 9, 32, 16, 100.0
WIDTH = 320
OUTPUT, ONE = slice(NUM_HEADS * NUM_BITS, (NUM_HEADS + 1) * NUM_BITS), WIDTH - 1  # places in the residual

# Like Qwen 3's, it prints tools as JSON, and reasoning and calls between tags.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""


def train_tokenizer(texts, special=SPECIAL_TAGS, plain=PLAIN_TAGS):
    """Returns a small byte-level tokenizer, whose tokens cross the borders of the texts' words and markup."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    size, alphabet = 2**NUM_BITS - len(special) - len(plain) - 1, tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, chat_template=TEMPLATE)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(plain))
    return tokenizer


def after(message):
    """Returns the end of the prompt that `TEMPLATE` makes of a chat with this last message."""
    return f"\n{message}<|im_end|>\n<|im_start|>assistant\n"


def save_scripted_model(folder, replies):
    """Saves a model and its tokenizer. `replies` has what the model says, by the end of the prompt."""
    tokenizer = train_tokenizer([cue + reply for cue, reply in replies.items()])
    following = {}
    for cue, reply in replies.items():
        tokens = tokenizer.encode(cue)
        for token in tokenizer.encode(reply):
            assert following.setdefault(tuple(tokens[-NUM_HEADS:]), token) == token, f"{reply!r} is ambiguous"
            tokens.append(token)
    _model(following, tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def _model(following, eos):
    sizes = {
        "vocab_size": 2**NUM_BITS,
        "hidden_size": WIDTH,
        "head_dim": HEAD_SIZE,
        "intermediate_size": -(-len(following) // 64) * 64,
    }
    heads = {"num_attention_heads": NUM_HEADS, "num_key_value_heads": 1, "attention_bias": True}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": ROPE_BASE}, "max_position_embeddings": 4096}
    config = transformers.LlamaConfig(num_hidden_layers=1, eos_token_id=eos, **sizes, **heads, **rope)
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.zero_()
    (layer,), bits = model.model.layers, (torch.arange(2**NUM_BITS)[:, None] >> torch.arange(NUM_BITS) & 1) * 2.0 - 1
    model.model.embed_tokens.weight[:, :NUM_BITS], model.model.embed_tokens.weight[:, ONE] = bits, 1
    # Each norm meets as many ones and minus ones for any token, and these weights leave them so.
    layer.input_layernorm.weight += ((NUM_BITS + 1) / WIDTH) ** 0.5
    layer.post_attention_layernorm.weight += ((NUM_HEADS * NUM_BITS + 1) / WIDTH) ** 0.5
    model.model.norm.weight += 1

    attention, mlp = layer.self_attn, layer.mlp
    angles = -torch.arange(NUM_HEADS)[:, None] * ROPE_BASE ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    attention.q_proj.bias += 160 * torch.cat([angles.cos(), angles.sin()], 1).flatten()
    attention.k_proj.bias[: HEAD_SIZE // 2] = 1
    attention.v_proj.weight[:NUM_BITS, :NUM_BITS] = torch.eye(NUM_BITS)
    for head in range(1, NUM_HEADS):
        attention.o_proj.weight[head * NUM_BITS :, head * HEAD_SIZE :][:NUM_BITS, :NUM_BITS] = torch.eye(NUM_BITS)

    for neuron, (run, token) in enumerate(following.items()):
        wanted = bits[list(run[::-1])].flatten()
        mlp.gate_proj.weight[neuron, : len(wanted)] = 20 * wanted
        mlp.gate_proj.weight[neuron, ONE] = -20 * (len(wanted) - 1)  # so one wrong bit turns 20 into -20
        mlp.up_proj.weight[neuron, ONE] = 1 / 20
        mlp.down_proj.weight[OUTPUT, neuron] = bits[token]
    model.lm_head.weight[:, OUTPUT] = 10 * bits
    model.lm_head.weight[eos, ONE] = 15
    return model
