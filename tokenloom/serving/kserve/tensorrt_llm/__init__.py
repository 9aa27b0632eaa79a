"""The models of TensorRT-LLM's back end: `ids` is `tensorrt_llm`, and `text` is `ensemble` and `tensorrt_llm_bls`.

Both take the tensors in `inputs`, read each row of them with `rows`, run the rows with `batch`, and reply with the
tensors in `outputs`.
"""
