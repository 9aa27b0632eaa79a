"""Batch files: `tokenloom generate --input`."""

import argparse
import hashlib
import logging
import sys

from tokenloom.cli.batch.answering import Answerer, answer_all
from tokenloom.cli.batch.entries import Record, keys_of
from tokenloom.cli.batch.formats import read_entries
from tokenloom.cli.batch.output import Output, Run, open_output
from tokenloom.cli.batch.prompts import KEYS, Prompts
from tokenloom.cli.options import config_fields
from tokenloom.executor.launch import peers
from tokenloom.extras import require_extra
from tokenloom.text.llm import LLM
from tokenloom.version import __version__

logger = logging.getLogger("tokenloom")

SPEED_ONLY = "num_threads", "draft_model", "prompt_lookup_tokens"  # these may change before a run goes on


class Batch:
    """Holds the file that the flags name. It is read at once, so that a fault shows before the model is loaded."""

    def __init__(self, args: argparse.Namespace) -> None:
        # Bytes that are not UTF-8 survive the read, to be reported with their line's number.
        text = args.input.read_text(encoding="utf-8-sig", errors="surrogateescape")
        self._args, self._checksum = args, hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
        self._format, self._entries = read_entries(args.input, text, args.format)
        if self._format == "openai":
            require_extra("http", "OpenAI's batch format")
        else:
            self._name_other_keys()

    def answer(self, llm: LLM, flags: Record, as_chat: bool) -> int:
        """Writes the output, and returns the exit status. `flags` are the fields of SamplingParams that are set."""
        answerer = self._answerer(llm, flags, as_chat)
        if self._args.output is None:
            return answer_all(self._entries, answerer, Output(sys.stdout.buffer))
        with open_output(self._args.output, self._run(llm, flags)) as output:
            return answer_all(self._entries, answerer, output)

    def _name_other_keys(self) -> None:
        """Logs the keys that are only copied to the output, so that a misspelt setting is noticed."""
        if others := [key for key in keys_of(self._entries) if key not in KEYS]:
            logger.info("These are not settings, and are only copied: %.200s", ", ".join(map(repr, others)))

    def _answerer(self, llm: LLM, flags: Record, as_chat: bool) -> Answerer:
        if self._format != "openai":
            return Prompts(llm, flags, as_chat)
        from tokenloom.cli.batch.openai_calls import OpenAiCalls

        return OpenAiCalls(llm, self._args.model, flags)

    def _run(self, llm: LLM, flags: Record) -> Run:
        args, model = self._args, llm.executor.model_info
        settings = {name: value for name, value in config_fields(args).items() if name not in SPEED_ONLY}
        settings |= {name: vars(args)[name] for name in ("raw", "chat_template", "parse_special_tokens", "tp", "pp")}
        settings |= {"format": self._format, "ranks": peers.world_size(), "device": model.device, "dtype": model.dtype}
        assert llm.executor.model_identity is not None
        return Run(__version__, llm.executor.model_identity, settings | flags, self._checksum)
