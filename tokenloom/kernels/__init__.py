"""The arithmetic of a model step: one interface, a plain torch twin and a tuned CPU back end."""
