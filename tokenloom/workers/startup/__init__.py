"""How a rank starts: it takes a device, chooses its kernels, loads its shard and sizes the KV cache."""
