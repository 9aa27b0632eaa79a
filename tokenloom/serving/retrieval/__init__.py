"""Embeddings in OpenAI's protocol, and reranking in the one that Cohere, Jina and vLLM share."""
