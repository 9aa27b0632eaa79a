"""The ways in: TensorRT-LLM's module name, text and the command line."""
