"""A worker for NVIDIA Dynamo, whose frontend owns HTTP, tokenizing and routing.

It serves an endpoint of Dynamo's runtime, as Dynamo's workers for vLLM and TensorRT-LLM do. The `LLMEngine` class would
be less code, but it ends a stream at the first finish reason, which cuts short all but one of `n` choices.

Dynamo is an extra. Only `handler.py`, `load.py`, `registration.py` and `worker.py` import it.
"""
