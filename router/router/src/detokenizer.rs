//! Builds a sequence's text from its tokens' bytes, as `tokenloom/text/stream.py` does.

/// Decodes one sequence, up to its first stop string.
///
/// The bytes of an unfinished character are held back, and those that can become none are U+FFFD.
pub struct Detokenizer {
    stops: Vec<String>,
    starts_text: bool,
    held: Vec<u8>,
    pub text: String,
    pub has_stopped: bool,
}

impl Detokenizer {
    /// Begins an empty text. With `starts_text` it continues no prompt, so a leading space is dropped.
    pub fn new(stops: Vec<String>, starts_text: bool) -> Self {
        Self { stops, starts_text, held: Vec::new(), text: String::new(), has_stopped: false }
    }

    /// Takes a token's bytes, and returns the text that they add. A stop string ends the text, even inside a token.
    pub fn add(&mut self, mut bytes: &[u8]) -> &str {
        if !bytes.is_empty() && std::mem::take(&mut self.starts_text) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let start = self.text.len();
        self.decode(bytes);
        let ends_stop = |&end: &usize| self.stops.iter().any(|x| self.text.as_bytes()[..end].ends_with(x.as_bytes()));
        if let Some(end) = (start + 1..=self.text.len()).find(ends_stop) {
            self.text.truncate(end);
            self.has_stopped = true;
        }
        &self.text[start..]
    }

    fn decode(&mut self, bytes: &[u8]) {
        self.held.extend(bytes);
        let ready = self.held.len() - unfinished_len(&self.held);
        self.text += &String::from_utf8_lossy(&self.held[..ready]);
        self.held.drain(..ready);
    }
}

/// Returns how many bytes at the end may still become a character.
fn unfinished_len(bytes: &[u8]) -> usize {
    if let [.., 0xED, 0xA0..=0xBF] = bytes {
        return 2; // the start of a surrogate, which Python's decoder also rejects only at its third byte
    }
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) { last.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts<'a>(stops: &[&str], starts_text: bool, tokens: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
        let mut detokenizer = Detokenizer::new(stops.iter().map(|&stop| stop.into()).collect(), starts_text);
        tokens.into_iter().map(|bytes| detokenizer.add(bytes).to_owned()).collect()
    }

    #[test]
    fn a_character_comes_with_its_last_byte() {
        assert_eq!(texts(&[], false, "a🫖é".as_bytes().chunks(1)), ["a", "", "", "", "🫖", "", "é"]);
        assert_eq!(texts(&[], false, [&b"a\xC3"[..], b"", b"\xA9"]), ["a", "", "é"]);
    }

    #[test]
    fn bytes_that_can_become_no_character_are_replaced_when_python_replaces_them() {
        assert_eq!(texts(&[], false, b"\xFF\xF0\x9Fa".chunks(1)), ["\u{FFFD}", "", "", "\u{FFFD}a"]);
        assert_eq!(texts(&[], false, b"\xED\xA0\x80".chunks(1)), ["", "", &"\u{FFFD}".repeat(3)]);
    }

    #[test]
    fn the_stop_that_ends_first_cuts_its_token() {
        assert_eq!(texts(&["bcde", "éc"], false, [&b"ab"[..], "écde".as_bytes()]), ["ab", "éc"]);
    }

    #[test]
    fn only_the_first_space_of_a_new_text_is_dropped() {
        assert_eq!(texts(&[], true, [&b""[..], b" ", b" a"]), ["", "", " a"]);
    }
}
