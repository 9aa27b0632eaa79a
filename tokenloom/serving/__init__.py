"""One server for the clients of OpenAI, Anthropic, TGI and Triton Inference Server.

Each protocol has a folder, which translates its calls onto the text layer, and an entry in `server.PROTOCOLS`. "Adding
a protocol" in docs/serving.md has the steps.
"""
