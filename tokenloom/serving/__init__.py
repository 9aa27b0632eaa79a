"""One server for the clients of Triton, TGI and OpenAI. Each protocol is a translation onto the text layer."""
