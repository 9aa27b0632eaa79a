"""Has `--help` give every option's default."""

import argparse


class WithDefaults(argparse.HelpFormatter):
    """Ends an option's help with its default, unless the help says it. It must where None stands for a rule."""

    def _get_help_string(self, action: argparse.Action) -> str:
        text, default = action.help or "", action.default
        if "(default: " in text or not action.option_strings or default is argparse.SUPPRESS:
            return text
        value = "off" if default is False else "none" if default is None or default == [] else "%(default)s"
        return f"{text} (default: {value})"
