//! Turns one sequence's token ids into TGI's events, and those into its part of a whole reply.

use std::sync::Arc;

use serde::Serialize;
use tokenloom_client::{ExtendedRequest, FinishReason, Request};

use crate::backend::Backend;
use crate::detokenizer::Detokenizer;
use crate::validation::Body;

#[derive(Serialize)]
pub struct Token {
    id: u32,
    text: String,
    logprob: Option<f64>,
    special: bool,
}

#[derive(Serialize)]
pub struct Event {
    index: u32,
    token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Token>,
    generated_text: Option<String>,
    pub details: Option<Ending>,
    #[serde(skip)]
    prefill: Vec<Token>,
}

#[derive(Default, Serialize)]
pub struct Ending {
    finish_reason: &'static str,
    pub generated_tokens: u32,
    seed: Option<u64>,
    pub input_length: usize,
}

#[derive(Default, Serialize)]
pub struct Sequence {
    pub generated_text: String,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Default, Serialize)]
pub struct Details {
    #[serde(flatten)]
    pub ending: Ending,
    prefill: Vec<Token>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<Token>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub best_of_sequences: Vec<Sequence>,
}

impl Sequence {
    pub fn add(&mut self, event: Event) {
        self.details.prefill.extend(event.prefill);
        self.details.tokens.push(event.token);
        self.details.top_tokens.extend(Some(event.top_tokens).filter(|top| !top.is_empty()));
        if let (Some(text), Some(ending)) = (event.generated_text, event.details) {
            (self.generated_text, self.details.ending) = (text, ending);
        }
    }

    pub fn mean_logprob(&self) -> f64 {
        self.details.tokens.iter().filter_map(|token| token.logprob).sum::<f64>() / self.details.tokens.len() as f64
    }
}

/// Decodes one sequence, and writes the event for each of its tokens.
pub struct Writer {
    backend: Arc<Backend>,
    body: Arc<Body>,
    request: Request,
    detokenizer: Detokenizer,
    num_tokens: u32,
}

impl Writer {
    pub fn new(backend: Arc<Backend>, body: Arc<Body>, request: &ExtendedRequest) -> Self {
        // A guide counts every space.
        let starts_text = request.base.encoder_input_token_ids.is_some() && request.guide.is_none();
        let detokenizer = Detokenizer::new(body.parameters.stop.clone().unwrap_or_default(), starts_text);
        Self { backend, body, request: request.base.clone(), detokenizer, num_tokens: 0 }
    }

    /// Returns the event for the next token. Only the last has `details` and the whole text.
    pub fn event(&mut self, id: u32, step: tokenloom_client::Token) -> Event {
        self.num_tokens += 1;
        let (mut token, is_end) = (self.token(id, step.log_prob), step.finish_reason == FinishReason::EndId);
        if !token.special {
            let bytes = if is_end { Vec::new() } else { self.backend.vocabulary.bytes_of(id) };
            token.text = self.detokenizer.add(&bytes).to_owned();
        }
        let details = self.ending(is_end);
        let echo = if self.body.parameters.return_full_text == Some(true) { self.body.inputs.as_str() } else { "" };
        Event {
            index: self.num_tokens,
            token,
            top_tokens: step.top_log_probs.iter().map(|&(id, logprob)| self.token(id, Some(logprob))).collect(),
            generated_text: details.is_some().then(|| format!("{echo}{}", self.detokenizer.text)),
            details,
            prefill: self.prefill(step.prompt_log_probs),
        }
    }

    /// Returns how the sequence has ended, if it has. The reasons are tried in TGI's order.
    fn ending(&self, is_end: bool) -> Option<Ending> {
        let reasons = [
            (self.num_tokens == self.request.max_tokens, "length"),
            (is_end, "eos_token"),
            (self.detokenizer.has_stopped, "stop_sequence"),
        ];
        reasons.into_iter().find(|&(holds, _)| holds).map(|(_, finish_reason)| Ending {
            finish_reason,
            generated_tokens: self.num_tokens,
            seed: self.request.sampling.as_ref().and_then(|sampling| sampling.seed),
            input_length: self.request.encoder_input_token_ids.as_ref().unwrap_or(&self.request.input_token_ids).len(),
        })
    }

    /// Returns the prompt's tokens, if they have log probs. Decoding so many must not hold up other tasks.
    fn prefill(&self, logprobs: Vec<Option<f64>>) -> Vec<Token> {
        if logprobs.is_empty() {
            return Vec::new();
        }
        let scored = self.request.input_token_ids.iter().zip(logprobs);
        tokio::task::block_in_place(|| scored.map(|(&id, logprob)| self.token(id, logprob)).collect())
    }

    fn token(&self, id: u32, logprob: Option<f64>) -> Token {
        let vocabulary = &self.backend.vocabulary;
        Token { id, text: vocabulary.spell(id), logprob, special: vocabulary.is_special(id) }
    }
}
