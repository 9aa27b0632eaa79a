//! Decodes tokens one at a time into whole characters, in time that is linear however long a character is awaited.

use tokenizers::{Result, Tokenizer};

/// A character has at most this many bytes, and a token has at least one.
const MAX_TOKENS_IN_CHAR: usize = 4;

pub struct Detokenizer<'a> {
    tokenizer: &'a Tokenizer,
    /// Decoders treat the start of a text apart, so a continuation is decoded after these tokens of our own.
    anchor: Vec<u32>,
    pending: Vec<u32>,
}

impl<'a> Detokenizer<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Result<Self> {
        let anchor = tokenizer.encode_fast(".", false)?.get_ids().to_vec();
        Ok(Self { tokenizer, anchor, pending: Vec::new() })
    }

    /// Returns the text that this token completes. The tokens of an unfinished character wait for the rest of it.
    pub fn add(&mut self, id: u32, starts_text: bool) -> Result<String> {
        if self.tokenizer.id_to_token(id).is_none() {
            return Ok(String::new()); // a model may have more ids than its tokenizer
        }
        self.pending.push(id);
        if !self.ends_in_whole_char()? {
            return Ok(String::new());
        }
        let anchor = if starts_text { &[] } else { &self.anchor[..] };
        let text = self.tokenizer.decode(&[anchor, &self.pending].concat(), false)?;
        self.pending.clear();
        Ok(text.get(self.tokenizer.decode(anchor, false)?.len()..).unwrap_or_default().to_owned())
    }

    /// Whether the last few tokens end in a character. Each start is tried, since SentencePiece's decoder gives up on
    /// a run of bytes that begins inside one.
    fn ends_in_whole_char(&self) -> Result<bool> {
        for start in self.pending.len().saturating_sub(MAX_TOKENS_IN_CHAR)..self.pending.len() {
            if !self.tokenizer.decode(&self.pending[start..], false)?.ends_with(char::REPLACEMENT_CHARACTER) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use std::str::FromStr;

    use super::*;

    /// Returns a tokenizer whose token `b` is the byte `b`, as in Llama 2's.
    fn byte_fallback() -> Tokenizer {
        let vocab: serde_json::Map<_, _> = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
        let model = serde_json::json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true});
        let whole = serde_json::json!({"model": model, "decoder": {"type": "ByteFallback"}});
        Tokenizer::from_str(&whole.to_string()).unwrap()
    }

    fn decode(ids: impl IntoIterator<Item = u32>) -> Vec<String> {
        let tokenizer = byte_fallback();
        let mut detokenizer = Detokenizer::new(&tokenizer).unwrap();
        ids.into_iter().map(|id| detokenizer.add(id, true).unwrap()).collect()
    }

    #[test]
    fn a_character_comes_with_its_last_byte() {
        assert_eq!(decode("a🫖é".bytes().map(u32::from)), ["a", "", "", "", "🫖", "", "é"]);
        assert_eq!(decode([0xC3, 999, 999, 999, 999, 0xA9]).concat(), "é");
    }

    #[test]
    fn a_long_run_of_invalid_bytes_is_held_and_then_released() {
        let texts = decode(std::iter::repeat_n(0xFF, 5000).chain("ab".bytes().map(u32::from)));
        assert_eq!(texts[..5000].concat(), "");
        assert_eq!(texts[5000..], ["\u{FFFD}".repeat(5001), "b".into()]);
    }
}
