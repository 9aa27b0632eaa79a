"""Each protocol's rule for when decoding is greedy. They differ because each follows the system that it mirrors.

| Way in                     | Is greedy                                                            |
|----------------------------|----------------------------------------------------------------------|
| `SamplingParams`, OpenAI   | at a temperature of 0, whose default is 1                            |
| Anthropic                  | likewise                                                             |
| `SamplingConfig`, IPC      | unless `top_k` or `top_p` is set                                     |
| KServe                     | unless `top_k` or `top_p` is set, and is not 0                       |
| DJL                        | unless `do_sample` is true; without `do_sample`, as in KServe        |
| TGI                        | unless `top_k`, `top_p`, `do_sample` or a temperature but 1 is given |
| `tokenloom generate`       | unless `top_k`, `top_p`, `min_p` or a temperature is given           |
| `tensorrt_llm.LLM`         | likewise, and at a `top_p` of 0                                      |

`SamplingParams` and `SamplingConfig` are our own types. Each function below states one of the later rules: it takes
the settings that a client gave, and returns those that mean the same to one of our types.
"""

from typing import Any

SamplingFields = dict[str, Any]

FILTERS = frozenset({"top_k", "top_p"})
GREEDY: SamplingFields = {"temperature": 0}


def apply_kserve_rule(given: SamplingFields) -> SamplingFields:
    """Returns fields of `SamplingConfig`. A top-k or top-p of 0 becomes None, which turns off the server's default."""
    return {name: None if name in FILTERS and not value else value for name, value in given.items()}


def apply_djl_rule(given: SamplingFields) -> SamplingFields:
    """Returns fields of `SamplingParams`. A top-k or top-p of 0 is off, and so is a top-k of -1."""
    fields = {name: x for name, x in given.items() if name not in FILTERS or (x and (name, x) != ("top_k", -1))}
    samples = fields.pop("do_sample", FILTERS & fields.keys())
    return fields if samples else fields | GREEDY


def apply_tgi_rule(given: SamplingFields) -> SamplingFields:
    """Returns fields of `SamplingParams`. As in TGI, a filter or a temperature samples even without `do_sample`."""
    fields = dict(given)
    samples = fields.pop("do_sample", False) or FILTERS & fields.keys() or fields.get("temperature", 1) != 1
    return fields if samples else fields | GREEDY


def apply_command_line_rule(given: SamplingFields) -> SamplingFields:
    """Returns fields of `SamplingParams`. A filter without a temperature samples at 1."""
    samples = {*FILTERS, "min_p", "temperature"} & given.keys()
    return given if samples else given | GREEDY


def apply_llmapi_rule(given: SamplingFields) -> SamplingFields:
    """Returns fields of `SamplingParams`, from those of TensorRT-LLM's, in which None is unset."""
    if given["top_p"] == 0:
        return given | {"top_p": None} | GREEDY
    samples = any(given[name] is not None for name in (*FILTERS, "min_p", "temperature"))
    return given if samples else given | GREEDY
