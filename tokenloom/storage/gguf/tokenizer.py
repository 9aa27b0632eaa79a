"""Builds the tokenizer that a GGUF file describes. Importing this takes seconds, since it imports transformers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from tokenloom.storage.gguf.file import read_metadata
from tokenloom.storage.gguf.header import StoredList
from tokenloom.storage.gguf.metadata import Metadata
from tokenloom.storage.gguf.tokens import BYTE_LEVEL, SENTENCEPIECE, by_token, token_of, typed_tokens

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells one
ROLES = {"bos_token": "bos", "eos_token": "eos"}
MINOR_ROLES = {"unk_token": "unknown", "pad_token": "padding"}  # a file may give these to an ordinary token, such as !
ADDED = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED  # these are found in a text before it is split
INSTEAD = "Name the original model as the tokenizer"

CONTRACTION, LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(number: str) -> str:
    """Returns the pattern of Llama 3 and Qwen, which takes a run of letters as a word. `number` matches digits."""
    return "|".join([CONTRACTION, LEAD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", BLANKS])


def _by_case(number: str, ending: str = "") -> str:
    """Returns the pattern of Tekken and GPT-4o, which also begins a word at a capital letter."""
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}", f"{LEAD}{UPPER}+{LOWER}*{ending}"
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", BLANKS])


class Splitting(NamedTuple):
    """How a byte-level tokenizer cuts a text into words. A file has only a name for it."""

    patterns: tuple[str, ...]  # each cuts what the one before has left
    takes_whole_words: bool = False  # a word that is a token is not merged from its bytes
    adds_bos: bool = False  # unless the file says otherwise
    composes: bool = False  # the text is brought into Unicode's form NFC first


SPLITTINGS = {
    "gpt-2": Splitting((GPT_2,)),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], Splitting((_by_words(r"\p{N}{1,3}"),), True, True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], Splitting((_by_words(r"\p{N}{1,3}"),))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], Splitting((_by_words(r"\p{N}"),), composes=True)),
    **dict.fromkeys(["tekken", "pixtral"], Splitting((_by_case(r"\p{N}"),), True, True)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], Splitting((r"\p{N}", GPT_2))),
    "gpt-4o": Splitting((_by_case(r"\p{N}{1,3}", f"{CONTRACTION}?"),)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")),
}


def read_tokenizer(first: Path) -> Any:
    """Returns transformers' tokenizer for a model, with its special tokens and chat templates, given its first file."""
    metadata = read_metadata(first)
    if (kind := metadata.need(key := "tokenizer.ggml.model", str)) not in (SENTENCEPIECE, BYTE_LEVEL):
        raise metadata.invalid(key, f"that is not supported; these are: {SENTENCEPIECE}, {BYTE_LEVEL}. {INSTEAD}")
    tokens, types = _vocabulary(metadata, kind)
    backend, adds_bos = (_sentencepiece if kind == SENTENCEPIECE else _byte_level)(metadata, tokens, types)
    is_phi_3 = kind == SENTENCEPIECE and metadata.peek("general.architecture") == "phi3"
    backend.add_tokens([_added(*each, is_phi_3) for each in zip(tokens, types, strict=True) if each[1] in ADDED])
    ids = _special_ids(metadata, types)
    special = {field: tokens[number] for field, number in ids.items()}
    before = ["bos_token"] if metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos) else []
    after = ["eos_token"] if metadata.get("tokenizer.ggml.add_eos_token", bool, False) else []
    if missing := [field for field in before + after if field not in special]:
        raise metadata.invalid(f"tokenizer.ggml.{missing[0]}_id", "that token is to be added to each prompt")
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[{"id": field, "ids": [ids[field]], "tokens": [special[field]]} for field in before + after],
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_chat_templates(metadata), **special)


def _vocabulary(metadata: Metadata, kind: str) -> tuple[list[str], list[int]]:
    """Returns the tokens, each spelt as no other is, and their types."""
    types: dict[str, int] = {}
    for number, (token, type) in enumerate(typed_tokens(metadata)):
        if kind == SENTENCEPIECE and type == TokenType.USER_DEFINED:
            token = token.replace(SPACE, " ")
        if token in types or not token:
            token, type = f"[PAD{number}]", TokenType.UNUSED
        types[token] = type
    return list(types), list(types.values())


def _special_ids(metadata: Metadata, types: list[int]) -> dict[str, int]:
    """Returns the ids by transformers' field. It splits texts at those tokens, and may leave them out of the output."""
    ids = {field: token_of(metadata, role, len(types)) for field, role in (ROLES | MINOR_ROLES).items()}
    given = {field: number for field, number in ids.items() if number is not None}
    return {field: number for field, number in given.items() if field in ROLES or types[number] in ADDED}


def _sentencepiece(metadata: Metadata, tokens: list[str], types: list[int]) -> tuple[Tokenizer, bool]:
    """Returns a BPE that merges the pair of the best score first, and whether it usually adds a `bos`."""
    if metadata.get(key := "tokenizer.ggml.remove_extra_whitespaces", bool, False):
        raise metadata.invalid(key, f"that is not supported. {INSTEAD}")
    vocab = _ids(tokens, types)
    scored = zip(tokens, types, by_token(metadata, "scores", 0.0), strict=True)
    scores = {token: score for token, type, score in scored if type == TokenType.NORMAL}
    if len(set(scores.values())) == 1:  # it was made from a tokenizer.json, whose tokens are in the order of merging
        scores = {token: -vocab[token] for token in scores}
    unknown = token_of(metadata, "unknown", len(tokens))
    fallback = {"byte_fallback": True, "fuse_unk": True, "unk_token": None if unknown is None else tokens[unknown]}
    backend = Tokenizer(BPE(vocab, generate_merges(vocab, scores), **fallback))
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    is_gemma = metadata.get("general.architecture", str, "").startswith("gemma")  # Google's files do not say
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma):
        encoding, decoding = [normalizers.Prepend(SPACE), *encoding], [*decoding, decoders.Strip(" ", left=1)]
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend, True


def _byte_level(metadata: Metadata, tokens: list[str], types: list[int]) -> tuple[Tokenizer, bool]:
    """Returns a BPE of bytes with the file's merges, and whether it usually adds a `bos`."""
    if (splitting := SPLITTINGS.get(metadata.get(key := "tokenizer.ggml.pre", str, ""))) is None:
        raise metadata.invalid(key, f"that is not supported; these are: {', '.join(SPLITTINGS)}. {INSTEAD}")
    if metadata.get(key := "tokenizer.ggml.add_space_prefix", bool, False):
        raise metadata.invalid(key, f"that is not supported in a byte-level tokenizer. {INSTEAD}")
    # A vocabulary of single bytes has no merges, and a writer leaves out an empty list.
    is_merged = any(len(token) > 1 and type == TokenType.NORMAL for token, type in zip(tokens, types, strict=True))
    listed: Iterable[str] = metadata.need("tokenizer.ggml.merges", StoredList) if is_merged else []
    merges = [merge.partition(" ")[::2] for merge in listed]
    backend = Tokenizer(BPE(_ids(tokens, types), merges, ignore_merges=splitting.takes_whole_words))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _added(token: str, type: int, is_phi_3: bool) -> AddedToken:
    # Phi 3's markers swallow the white space that follows them. No file says so, but llama.cpp does it too.
    strips = is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>")
    return AddedToken(token, rstrip=strips, normalized=False, special=type != TokenType.USER_DEFINED)


def _ids(tokens: list[str], types: list[int]) -> dict[str, int]:
    """Returns the id of each token, without those at the end that only pad the vocabulary to the model's size."""
    count = max((number + 1 for number, type in enumerate(types) if type != TokenType.UNUSED), default=0)
    return {token: number for number, token in enumerate(tokens[:count])}


def _chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    """Returns the one chat template, or several by their names."""
    others, default = metadata.under("tokenizer.chat_template"), metadata.get("tokenizer.chat_template", str, "")
    named = {name: others.need(name, str) for name in others.names()}
    if not named:
        return default or None
    return named | {"default": default} if default else named
