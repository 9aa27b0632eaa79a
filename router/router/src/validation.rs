//! TGI's request, its rules, and the executor's request that it becomes.

use std::fmt::Display;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::RangeBounds;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tokenloom_client::{Output, Request, Sampling};

use crate::backend::Backend;
use crate::error::{Error, Result};

pub const MAX_BEST_OF: i64 = 2;
pub const MAX_STOP_SEQUENCES: usize = 4;
pub const MAX_TOP_N_TOKENS: i64 = 5;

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
}

impl Body {
    /// Checks the body, and returns the executor's request for it. Each call draws a new seed if none is set.
    ///
    /// It tokenizes, which can take long enough to need a thread of its own.
    pub fn to_request(&self, backend: &Backend, is_streamed: bool) -> Result<Request> {
        let (given, model) = (&self.parameters, backend.client.hello());
        let max_total = i64::from(model.max_seq_len);
        given.check(max_total - 1, is_streamed)?;
        ensure(!self.inputs.is_empty(), "`inputs` cannot be empty")?;

        let encoding = backend.tokenizer.encode_fast(self.inputs.as_str(), true).map_err(Error::validation)?;
        let prompt =
            &encoding.get_ids()[given.truncate.map_or(0, |kept| encoding.len().saturating_sub(kept as usize))..];
        let length = prompt.len() as i64;
        ensure(length < max_total, format!("`inputs` must have less than {max_total} tokens. Given: {length}"))?;
        let max_tokens = given.max_new_tokens.unwrap_or(max_total - length);
        let rule = format!("`inputs` tokens + `max_new_tokens` must be <= {max_total}");
        ensure(
            max_tokens <= max_total - length,
            format!("{rule}. Given: {length} `inputs` tokens and {max_tokens} `max_new_tokens`"),
        )?;

        let (encoder_input, prompt) = match model.decoder_start_token_id {
            Some(start) => (Some(prompt.to_vec()), vec![start]),
            None => (None, prompt.to_vec()),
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
