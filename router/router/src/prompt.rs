//! Tokenizes a prompt at about the cost of one that fits, however long it is.
//!
//! No number of bytes is too many for every tokenizer: a token can be very long, and some drop blanks. So the tokenizer
//! itself counts, over a part of the text that doubles until it has enough tokens.

use std::sync::Arc;

use serde::Serialize;
use tokenizers::Tokenizer;

use crate::error::{Error, Result};

const FIRST_BYTES_PER_TOKEN: usize = 6; // more than ordinary text has, so a prompt that fits is tokenized once
const MIN_SLACK: usize = 1024;

/// A token, with the bytes of the text that it stands for.
#[derive(Serialize)]
pub struct Span {
    id: u32,
    text: String,
    start: usize,
    stop: usize,
}

pub struct PromptEncoder {
    tokenizer: Arc<Tokenizer>,
    /// The most tokens that a cut can add to a text, by breaking a token or a word into its bytes.
    slack: usize,
}

impl PromptEncoder {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let slack = tokenizer.get_vocab(true).keys().map(String::len).fold(MIN_SLACK, usize::max);
        Self { tokenizer, slack }
    }

    /// Returns a text's tokens, or an error if it has `limit` or more.
    pub fn whole(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        let tokens = self.first(text, limit)?;
        let given = match tokens.len() {
            count if count < limit => return Ok(tokens),
            count if count <= limit + self.slack => count.to_string(),
            count => format!("at least {}", count - self.slack),
        };
        Err(Error::validation(format!("`inputs` must have less than {limit} tokens. Given: {given}")))
    }

    /// Returns a text's last `count` tokens.
    pub fn last(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        let mut tokens = self.enough(text, count, |span| &text[word_start(text, text.len() - span, span)..])?;
        Ok(tokens.split_off(tokens.len().saturating_sub(count)))
    }

    /// Returns a text's tokens with their places in it, or an error if it has over `limit`.
    pub fn spans(&self, text: &str, limit: usize) -> Result<Vec<Span>> {
        if self.first(text, limit)?.len() > limit {
            return Err(Error::validation(format!(
                "`inputs` has over {limit} tokens, which is the limit of /tokenize"
            )));
        }
        let encoding = self.tokenizer.encode(text, true).map_err(Error::validation)?;
        let span = |(&id, &(start, stop)): (&u32, &(usize, usize))| {
            let bytes = text.as_bytes().get(start..stop).unwrap_or_default();
            Span { id, text: String::from_utf8_lossy(bytes).into_owned(), start, stop }
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(span).collect())
    }

    /// Returns all of a text's tokens, or those of a start of it that has over `count`.
    fn first(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        self.enough(text, count, |span| &text[..char_start(text, span)])
    }

    /// Returns the tokens of the first `part(span)` that surely has over `count` of the text's, or else of all of it.
    fn enough<'a>(&self, text: &'a str, count: usize, part: impl Fn(usize) -> &'a str) -> Result<Vec<u32>> {
        let mut span = (count + self.slack) * FIRST_BYTES_PER_TOKEN;
        while span < text.len() {
            let tokens = self.encode(part(span))?;
            if tokens.len() > count + self.slack {
                return Ok(tokens);
            }
            span *= 2;
        }
        self.encode(text)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, true).map_err(Error::validation)?.get_ids().to_vec())
    }
}

/// Moves a cut back by up to `reach` bytes to where a word ends, since a word's tokens are counted off from its start.
fn word_start(text: &str, cut: usize, reach: usize) -> usize {
    let bytes = text.as_bytes();
    let is_border = |&at: &usize| at == 0 || (bytes[at].is_ascii_whitespace() && !bytes[at - 1].is_ascii_whitespace());
    (cut.saturating_sub(reach)..=cut).rev().find(is_border).unwrap_or_else(|| char_start(text, cut))
}

fn char_start(text: &str, cut: usize) -> usize {
    (0..=cut).rev().find(|&at| text.is_char_boundary(at)).unwrap_or(0)
}
