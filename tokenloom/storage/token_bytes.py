"""The bytes that a token stands for. Text, log probs, offsets and guides all take them from here."""

import re

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's name for a byte

# A byte-level vocabulary writes a printable byte as its Latin-1 character, and the others in order from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHERS)}


def bytes_of_token(name: str, text: str) -> bytes:
    """Returns a token's bytes, from its name in the vocabulary and what the tokenizer decodes it to within a text.

    Decoding loses only bytes that are no whole character, so only then does the name count.
    """
    if REPLACEMENT in text:
        if match := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        if set(name) <= BYTE_OF_LETTER.keys():
            return bytes(BYTE_OF_LETTER[letter] for letter in name)
    elif not text and len(name) == 1 and "\x80" <= name <= "\xff":  # ByT5 names a byte so, and drops it when alone
        return name.encode("latin-1")
    return text.encode()
