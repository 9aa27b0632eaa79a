"""The executor over a Unix socket, for a router in any language. `docs/ipc.md` specifies the protocol."""
