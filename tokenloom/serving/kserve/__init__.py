"""KServe v2, the protocol of Triton Inference Server, with the models of two of that server's back ends.

`routes` (HTTP) and `grpc` decode tensors and look a model up in `models`. A model has one or more `forms`, which
`fastertransformer`, `ensemble` and `tensorrt_llm` define. A form's function answers one `inference`.
"""
