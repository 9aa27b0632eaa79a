"""What the model of the `actor` fixture says after each message, and the tools that it calls."""

import json

from scripted import after


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def user(text):
    return [{"role": "user", "content": text}]


PAY, WEATHER = function("pay", sum={"type": "integer"}), function("weather", city={"type": "string"})
TOOLS = [PAY, WEATHER]
VERDICT = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}
DOUBT = f"Perhaps {call('pay', sum=900)}? No."
TEA = "Tea 🫖 costs nine"

REPLIES = {
    after("Pay Bo."): f"<think>{DOUBT}</think>\n\n{call('pay', sum=9)}",
    after("Do both."): f"{call('weather', city='Rome')}\n{call('pay', sum=2)}",
    after("Steal."): call("steal", what="tea"),
    after("Post it."): call("post", town="Bath"),
    after("Is Oslo wet?"): f"<think>\nI must look.\n</think>\n\nOne moment.\n{call('weather', city='Oslo')}",
    after("Rain in Oslo"): "<think>It rains.</think>Yes, take a coat.",
    after("Judge."): '<think>Free {text} here.</think>\n\n{"wet": true}',
    after("Price?"): TEA,
    "<think></think>": "No thought.",
}
