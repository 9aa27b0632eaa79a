"""Keeps the abbreviations of released flags working, where a newer flag has made them ambiguous."""

# By command: a flag, and its shortest abbreviation in a release.
RELEASED = {
    "generate": {"--max-tokens": "--m", "--raw": "--r"},
    "serve": {
        "--api-key": "--a",
        "--drain-seconds": "--dr",
        "--grpc-port": "--g",
        "--kv-cache-tokens": "--k",
        "--lora": "--l",
        "--max-restarts": "--max-re",
    },
    "bench": {"--max-tokens": "--m", "--requests": "--re"},
}


def spell_out(arguments: list[str]) -> list[str]:
    """Returns a command and its arguments, with these abbreviations replaced by their flags."""
    flags = RELEASED.get(arguments[0], {}) if arguments else {}
    end = arguments.index("--") if "--" in arguments else len(arguments)  # all that follows is text

    def in_full(argument: str) -> str:
        name, equals, value = argument.partition("=")
        meant = [flag for flag, shortest in flags.items() if name.startswith(shortest) and flag.startswith(name)]
        return meant[0] + equals + value if meant else argument

    return [*map(in_full, arguments[:end]), *arguments[end:]]
