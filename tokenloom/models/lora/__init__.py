"""Reads LoRA adapters in PEFT's and TensorRT-LLM's forms, and installs them beside a rank's weights."""
