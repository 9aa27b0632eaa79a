"""Measures what a guide and adapters cost on `batch`."""

import json
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

import tokenloom as tl

from compare import print_table
from engines import through
from schemas import PERSON, some
from toys import save_adapters
from workloads import DEFAULT_MODEL

if __name__ == "__main__":
    # So many people that no request can end early.
    guide = tl.GuidedDecodingParams(tl.GuidedDecodingParams.GuideType.JSON_SCHEMA, json.dumps(some(PERSON, 5, 9)))
    with tempfile.TemporaryDirectory() as folder, tl.Executor(DEFAULT_MODEL) as executor:
        adapters = save_adapters(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL), Path(folder), 4, rank=16)
        engines = {
            "plain": through(executor, lambda _: {"cache_salt_id": 1}),
            "a nested JSON schema": through(executor, lambda _: {"guided_decoding_params": guide}),
            "four adapters": through(executor, lambda i: {"lora_config": adapters[i % 4]}),
        }
        print_table(engines, ["batch"], num_rounds=5)
