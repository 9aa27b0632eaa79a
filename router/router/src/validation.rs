//! TGI's request, its rules, and the executor's request that it becomes.

use std::fmt::Display;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::RangeBounds;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tokenloom_client::{Output, Request, Sampling};

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::limits::{MAX_BEST_OF, MAX_STOP_CHARS, MAX_STOP_SEQUENCES, MAX_TOP_N_TOKENS};

/// What a token and a log prob count for in the size of a reply, as in the Python server.
const TOKEN_BYTES: i64 = 8;
const LOGPROB_BYTES: i64 = 64;

#[derive(Deserialize)]
pub struct Body {
    pub inputs: String,
    #[serde(default = "sampling_by_default")]
    pub parameters: Parameters,
    pub stream: Option<bool>,
}

/// Holds a call's options. Null means unset, and as in TGI unknown keys are ignored.
#[derive(Default, Deserialize)]
pub struct Parameters {
    max_new_tokens: Option<i64>,
    do_sample: Option<bool>,
    temperature: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    seed: Option<u64>,
    truncate: Option<i64>,
    top_n_tokens: Option<i64>,
    pub best_of: Option<i64>,
    pub stop: Option<Vec<String>>,
    pub return_full_text: Option<bool>,
    pub details: Option<bool>,
    pub decoder_input_details: Option<bool>,
    typical_p: Option<f64>,
    watermark: Option<bool>,
    grammar: Option<IgnoredAny>,
    adapter_id: Option<IgnoredAny>,
}

fn sampling_by_default() -> Parameters {
    Parameters { do_sample: Some(true), ..Parameters::default() }
}

fn ensure(holds: bool, why: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::validation(why)) }
}

fn within<T: PartialOrd + Display>(name: &str, given: Option<T>, range: impl RangeBounds<T>, rule: &str) -> Result<()> {
    given.map_or(Ok(()), |value| ensure(range.contains(&value), format!("`{name}` must be {rule}. Given: {value}")))
}

impl Parameters {
    /// Whether TGI would sample. `tokenloom/text/greedy.py` has the same rule, beside those of the other protocols.
    fn samples(&self) -> bool {
        self.do_sample == Some(true)
            || self.temperature.is_some_and(|t| t != 1.0)
            || self.top_k.is_some()
            || self.top_p.is_some()
    }

    fn check(&self, max_input: i64, is_streamed: bool) -> Result<()> {
        let positive = (Excluded(0.0), Unbounded);
        within("temperature", self.temperature, positive, "strictly positive")?;
        within("repetition_penalty", self.repetition_penalty, positive, "strictly positive")?;
        within("frequency_penalty", self.frequency_penalty, -2.0..=2.0, ">= -2.0 and <= 2.0")?;
        within("top_p", self.top_p, (Excluded(0.0), Excluded(1.0)), "> 0.0 and < 1.0")?;
        within("top_k", self.top_k, 1.., "strictly positive")?;
        within("max_new_tokens", self.max_new_tokens, 1.., "strictly positive")?;
        within("truncate", self.truncate, 1..=max_input, &format!("> 0 and <= {max_input}"))?;
        within("best_of", self.best_of, 1..=MAX_BEST_OF, &format!("> 0 and <= {MAX_BEST_OF}"))?;
        within("top_n_tokens", self.top_n_tokens, 0..=MAX_TOP_N_TOKENS, &format!(">= 0 and <= {MAX_TOP_N_TOKENS}"))?;
        let stops = self.stop.as_deref().unwrap_or_default();
        within("stop", Some(stops.len()), ..=MAX_STOP_SEQUENCES, &format!("at most {MAX_STOP_SEQUENCES} sequences"))?;
        ensure(!stops.iter().any(String::is_empty), "`stop` cannot hold an empty sequence")?;
        let longest = stops.iter().map(|stop| stop.chars().count()).max();
        within("stop", longest, ..=MAX_STOP_CHARS, &format!("sequences of at most {MAX_STOP_CHARS} characters"))?;
        if self.best_of > Some(1) {
            ensure(self.samples(), "you must use sampling when `best_of` is > 1")?;
            ensure(self.seed.is_none(), "`seed` must not be set when `best_of` > 1")?;
            ensure(!is_streamed, "`best_of` != 1 is not supported when streaming tokens")?;
        }
        let streams_input_details = is_streamed && self.decoder_input_details == Some(true);
        ensure(!streams_input_details, "`decoder_input_details` == true is not supported when streaming tokens")?;
        ensure(self.typical_p.is_none(), "`typical_p` is not supported")?;
        ensure(self.watermark != Some(true), "`watermark` is not supported")?;
        ensure(self.grammar.is_none(), "`grammar` is not supported")?;
        ensure(self.adapter_id.is_none(), "`adapter_id` is not supported")
    }

    /// Returns the most tokens to generate. Without `max_new_tokens`, that is as many as fit the model and the reply.
    fn max_tokens(&self, prompt_len: i64, max_total: i64, max_reply_bytes: i64) -> Result<i64> {
        let asked = self.max_new_tokens.unwrap_or(1);
        let rule = format!("`inputs` tokens + `max_new_tokens` must be <= {max_total}");
        ensure(
            asked <= max_total - prompt_len,
            format!("{rule}. Given: {prompt_len} `inputs` tokens and {asked} `max_new_tokens`"),
        )?;

        let (best_of, top_n) = (self.best_of.unwrap_or(1), self.top_n_tokens.unwrap_or(0));
        let num_prefill = if self.decoder_input_details == Some(true) { prompt_len } else { 0 };
        let prefill_bytes = best_of * num_prefill * (TOKEN_BYTES + LOGPROB_BYTES);
        let step_bytes = best_of * (TOKEN_BYTES + LOGPROB_BYTES * (1 + top_n));
        let reply_bytes = prefill_bytes + asked * step_bytes;
        ensure(
            reply_bytes <= max_reply_bytes,
            format!(
                "the reply must take at most {max_reply_bytes} bytes. Given: {reply_bytes}, for {asked} `max_new_tokens`, \
                 {top_n} `top_n_tokens`, {best_of} `best_of` and {num_prefill} tokens of `decoder_input_details`"
            ),
        )?;
        let fitting = (max_total - prompt_len).min((max_reply_bytes - prefill_bytes) / step_bytes);
        Ok(self.max_new_tokens.unwrap_or(fitting))
    }
}

impl Body {
    /// Checks the body, and returns the executor's request for it. Each call draws a new seed if none is set.
    ///
    /// It tokenizes, which can take long enough to need a thread of its own.
    pub fn to_request(&self, backend: &Backend, is_streamed: bool, max_reply_bytes: u32) -> Result<Request> {
        let (given, model) = (&self.parameters, backend.client.hello());
        let max_total = i64::from(model.max_seq_len);
        given.check(max_total - 1, is_streamed)?;
        ensure(!self.inputs.is_empty(), "`inputs` cannot be empty")?;

        let prompt = match given.truncate {
            Some(kept) => backend.encoder.last(&self.inputs, kept as usize)?,
            None => backend.encoder.whole(&self.inputs, max_total as usize)?,
        };
        let max_tokens = given.max_tokens(prompt.len() as i64, max_total, max_reply_bytes.into())?;

        let (encoder_input, prompt) = match model.decoder_start_token_id {
            Some(start) => (Some(prompt), vec![start]),
            None => (None, prompt),
        };
        let sampling = Sampling {
            top_k: given.top_k.map(|k| k.min(model.vocab_size.into()) as u32),
            top_p: given.top_p.or(given.samples().then_some(1.0)),
            seed: given.samples().then(|| given.seed.unwrap_or_else(|| fastrand::u64(..))),
            temperature: given.temperature,
            repetition_penalty: given.repetition_penalty,
            frequency_penalty: given.frequency_penalty,
            prompt_ignore_length: Some(prompt.len() as u32),
            ..Sampling::default()
        };
        let output = Output {
            return_log_probs: true,
            top_log_probs: given.top_n_tokens.unwrap_or(0) as u32,
            return_prompt_log_probs: given.decoder_input_details == Some(true),
        };
        Ok(Request {
            input_token_ids: prompt,
            encoder_input_token_ids: encoder_input,
            max_tokens: max_tokens as u32,
            sampling: Some(sampling),
            output: Some(output),
            end_id: Some(model.eos_token_ids.clone()),
            ..Request::default()
        })
    }
}
