"""Tokenloom in the shapes that other systems expect: TensorRT-LLM's module, a router's socket and DJL's handler."""
