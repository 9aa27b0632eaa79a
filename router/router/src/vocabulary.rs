//! The bytes that a token stands for, by the rule of `tokenloom/storage/token_bytes.py`.

use std::char::REPLACEMENT_CHARACTER;
use std::sync::Arc;

use tokenizers::{Result, Tokenizer};

pub struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    /// Decoders treat the start of a text apart, so a token is decoded after these tokens of our own.
    anchor: Vec<u32>,
    /// In characters, because an anchor that is a byte token becomes U+FFFD before a byte that is no character.
    anchor_len: usize,
}

impl Vocabulary {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let anchor = tokenizer.encode_fast(".", false)?.get_ids().to_vec();
        Ok(Self { anchor_len: tokenizer.decode(&anchor, false)?.chars().count(), anchor, tokenizer })
    }

    /// Returns a token's bytes in the middle of a text. One past the tokenizer's vocabulary has none.
    pub fn bytes_of(&self, id: u32) -> Vec<u8> {
        let Some(name) = self.tokenizer.id_to_token(id) else { return Vec::new() };
        let whole = self.tokenizer.decode(&[&self.anchor[..], &[id]].concat(), false).unwrap_or_default();
        let text: String = whole.chars().skip(self.anchor_len).collect();
        // Decoding loses only bytes that are no whole character, so only then does the name count.
        let named = text.contains(REPLACEMENT_CHARACTER).then(|| bytes_named(&name));
        named.flatten().unwrap_or_else(|| text.into())
    }

    /// Returns the text of one token, with U+FFFD for bytes that are no whole character.
    pub fn spell(&self, id: u32) -> String {
        String::from_utf8_lossy(&self.bytes_of(id)).into_owned()
    }

    pub fn is_special(&self, id: u32) -> bool {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }
}

/// Reads a token's name as SentencePiece's `<0xF0>`, or as the letters of a byte-level vocabulary.
fn bytes_named(name: &str) -> Option<Vec<u8>> {
    match name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        Some(digits) => u8::from_str_radix(digits, 16).ok().map(|byte| vec![byte]),
        None => name.chars().map(byte_of_letter).collect(),
    }
}

/// Returns the byte of a letter. A printable byte is its Latin-1 character, and the others go in order from U+0100.
fn byte_of_letter(letter: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(letter as usize - 0x100),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_bytes_in_either_kind_of_vocabulary() {
        assert_eq!(bytes_named("<0xF0>"), Some(vec![0xF0]));
        assert_eq!(bytes_named("ĠðŁŃ"), Some(vec![b' ', 0xF0, 0x9F, 0xAD]));
        assert_eq!(bytes_named("▁\u{FFFD}"), None);
    }
}
