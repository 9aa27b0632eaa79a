"""From logits to tokens: per-row settings and history, stop rules and beam selection."""
