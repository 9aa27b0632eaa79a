"""Triton's protocol, KServe v2, with the models of its FasterTransformer and TensorRT-LLM back ends."""
