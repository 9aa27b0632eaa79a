"""Chats for multimodal models: their templates get the text, and anything else is refused."""

import json

import numpy as np
import pytest
import transformers

from tokenloom.api.errors import InvalidArgumentError
from tokenloom.text.tokenizer import Tokenizer

from helpers import SMOL

# Like LLaVA's, it makes nothing of a content that is one text.
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}: "
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}<|im_end|>"
    "{% endfor %}"
)
TEXT = {"type": "text", "text": "What is this?"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A tokenizer whose template is only in the processor's file."""
    folder, plain = tmp_path_factory.mktemp("tokenizer"), transformers.AutoTokenizer.from_pretrained(SMOL)
    plain.chat_template = None
    plain.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": ONLY_PARTS}))
    return Tokenizer.load(str(folder))


@pytest.mark.parametrize("content", [TEXT["text"], [TEXT], [TEXT | {"image": None}]])
def test_a_template_that_reads_only_parts_gets_the_text_in_either_form(tokenizer, content):
    tokens = tokenizer.encode_chat([{"role": "user", "content": content, "images": []}])
    assert tokens == tokenizer.encode_plainly("user: What is this?<|im_end|>")


def test_the_text_stays_text_in_a_part(tokenizer):
    tokens = tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>"}])
    assert tokens.count(tokenizer.tokenizer.eos_token_id) == 1


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("image", {"content": [{"type": "image"}, TEXT]}),
        ("image", {"content": (TEXT, {"image": np.zeros((2, 2))})}),
        ("image_url", {"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}),
        ("images", {"content": "What is this?", "images": ["AAAA"]}),
        ("input_audio", {"content": {"type": "input_audio"}}),
        ("image", {"role": "tool", "content": [{"type": "image"}]}),
        ("video", {"content": [{"type": "video", "path": "a.mp4"}]}),
    ],
)
def test_what_is_not_text_is_refused_by_name(tokenizer, kind, fields):
    with pytest.raises(InvalidArgumentError, match=rf"messages\[1\] has content of the type '{kind}'"):
        tokenizer.encode_chat([{"role": "system", "content": "Be brief."}, {"role": "user"} | fields])


@pytest.mark.parametrize("result", [{"image": "nginx:1.27"}, {"type": "video"}, [{"title": "a", "videos": 0}]])
def test_a_tools_result_may_have_any_keys(result):
    tokenizer = Tokenizer.load(SMOL)
    tokenizer.tokenizer.chat_template = "{{ messages[0].content | tojson }}"
    tokens = tokenizer.encode_chat([{"role": "tool", "content": result}])
    assert tokens == tokenizer.encode_plainly(json.dumps(result))
