"""The public data: configs, requests, responses, stats and errors."""
