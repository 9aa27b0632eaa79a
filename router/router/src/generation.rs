//! Turns the executor's token ids into TGI's events and replies.

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::{Stream, TryStreamExt};
use serde::Serialize;
use tokenizers::Tokenizer;
use tokenloom_client::{FinishReason, Request};

use crate::backend::Backend;
use crate::detokenizer::Detokenizer;
use crate::error::{Error, Result};
use crate::validation::Body;

const LONG_PROMPT_BYTES: usize = 16 << 10;

/// Holds a client's call, and what it needs to run.
#[derive(Clone)]
pub struct Call {
    pub backend: Arc<Backend>,
    pub body: Arc<Body>,
    pub max_reply_bytes: u32,
}

impl Call {
    /// Checks and tokenizes the call on another thread, which keeps its turn even if the client hangs up.
    async fn into_request(self, is_streamed: bool) -> Result<Request> {
        let is_long = self.body.inputs.len() > LONG_PROMPT_BYTES;
        let turn = if is_long { self.backend.long_prompt_turns.clone().acquire_owned().await.ok() } else { None };
        let validate = move || {
            let _turn = turn;
            self.body.to_request(&self.backend, is_streamed, self.max_reply_bytes)
        };
        tokio::task::spawn_blocking(validate).await.map_err(Error::generation)?
    }
}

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

#[derive(Serialize)]
pub struct Ending {
    finish_reason: &'static str,
    generated_tokens: u32,
    seed: Option<u64>,
    input_length: usize,
}

#[derive(Serialize)]
pub struct Sequence {
    pub generated_text: String,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Serialize)]
pub struct Details {
    #[serde(flatten)]
    ending: Ending,
    prefill: Vec<Token>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<Token>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub best_of_sequences: Vec<Sequence>,
}

impl Sequence {
    pub fn mean_logprob(&self) -> f64 {
        self.details.tokens.iter().filter_map(|token| token.logprob).sum::<f64>() / self.details.tokens.len() as f64
    }
}

/// Runs a request, and yields an event for each token. The last event has the whole text.
///
/// Ending or dropping this stream cancels the request.
pub fn events(call: Call, is_streamed: bool) -> impl Stream<Item = Result<Event>> {
    try_stream! {
        let request = call.clone().into_request(is_streamed).await?;
        let Call { backend, body, .. } = call;
        let mut writer = Writer::new(&backend.encoder.tokenizer, &body, request.clone()).map_err(Error::generation)?;
        let mut steps = backend.client.generate(request);
        for index in 1.. {
            let step = steps.try_next().await?.unwrap_or_default();
            let id = step.token.ok_or_else(|| Error::incomplete("the executor has cancelled the request"))?;
            let event = writer.event(index, id, step).map_err(Error::generation)?;
            let is_last = event.details.is_some();
            yield event;
            if is_last {
                break;
            }
        }
    }
}

/// Decodes one sequence, and writes the event for each of its tokens.
struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    body: &'a Body,
    request: Request,
    text: String,
    detokenizer: Detokenizer<'a>,
}

impl<'a> Writer<'a> {
    fn new(tokenizer: &'a Tokenizer, body: &'a Body, request: Request) -> tokenizers::Result<Self> {
        Ok(Self { tokenizer, body, request, text: String::new(), detokenizer: Detokenizer::new(tokenizer)? })
    }

    fn event(&mut self, index: u32, id: u32, step: tokenloom_client::Token) -> tokenizers::Result<Event> {
        let starts_text = self.text.is_empty() && self.request.encoder_input_token_ids.is_some();
        let token = Token { text: self.detokenizer.add(id, starts_text)?, ..self.token(id, step.log_prob) };
        let (given, prompt) = (&self.body.parameters, &self.request.input_token_ids);
        if !token.special {
            self.text += &token.text;
        }
        let finish_reason = if index == self.request.max_tokens {
            Some("length")
        } else if step.finish_reason == FinishReason::EndId {
            Some("eos_token")
        } else {
            given.stop.iter().flatten().any(|stop| self.text.ends_with(stop)).then_some("stop_sequence")
        };
        let echo = if given.return_full_text == Some(true) { self.body.inputs.as_str() } else { "" };
        let seed = self.request.sampling.as_ref().and_then(|sampling| sampling.seed);
        let input_length = self.request.encoder_input_token_ids.as_ref().unwrap_or(prompt).len();
        Ok(Event {
            index,
            token,
            top_tokens: step.top_log_probs.iter().map(|&(id, logprob)| self.token(id, Some(logprob))).collect(),
            generated_text: finish_reason.map(|_| format!("{echo}{}", self.text)),
            details: finish_reason.map(|finish_reason| Ending {
                finish_reason,
                generated_tokens: index,
                seed,
                input_length,
            }),
            prefill: self.prefill(step.prompt_log_probs),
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
        let added = self.tokenizer.get_added_vocabulary();
        let special = self.tokenizer.id_to_token(id).is_some_and(|name| added.is_special_token(&name));
        Token { id, text: self.tokenizer.decode(&[id], false).unwrap_or_default(), logprob, special }
    }
}

/// Runs a request to its end, and returns the whole sequence.
pub async fn complete(call: Call) -> Result<Sequence> {
    let (mut prefill, mut tokens, mut top_tokens) = (Vec::new(), Vec::new(), Vec::new());
    let mut events = std::pin::pin!(events(call, false));
    while let Some(event) = events.try_next().await? {
        prefill.extend(event.prefill);
        tokens.push(event.token);
        top_tokens.extend(Some(event.top_tokens).filter(|top| !top.is_empty()));
        if let (Some(generated_text), Some(ending)) = (event.generated_text, event.details) {
            let details = Details { ending, prefill, tokens, top_tokens, best_of_sequences: Vec::new() };
            return Ok(Sequence { generated_text, details });
        }
    }
    Err(Error::incomplete("the stream has ended early"))
}
