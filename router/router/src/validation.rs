//! TGI's request, its rules, and the executor's request that it becomes.
//!
//! The Python server has the same rules, in `tokenloom/serving/tgi/`. `tests/tgi_cases.py` holds the two together.

use std::fmt::{Debug, Display};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::RangeBounds;

use axum::Json;
use serde::Deserialize;
use tokenloom_client::{ExtendedRequest, Output, Request, Sampling, ServerInfo};

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::grammar::Grammar;
use crate::limits::{MAX_BEST_OF, MAX_STOP_CHARS, MAX_STOP_SEQUENCES, MAX_TOP_N_TOKENS};

/// What a token and a log prob count for in the size of a reply, as in the Python server.
const TOKEN_BYTES: i64 = 8;
const LOGPROB_BYTES: i64 = 64;

/// The executor takes a lower temperature for 0.
const MIN_TEMPERATURE: f64 = 1e-5;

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
    best_of: Option<i64>,
    pub stop: Option<Vec<String>>,
    pub return_full_text: Option<bool>,
    pub details: Option<bool>,
    pub decoder_input_details: Option<bool>,
    typical_p: Option<f64>,
    watermark: Option<bool>,
    grammar: Option<Grammar>,
    adapter_id: Option<String>,
}

fn sampling_by_default() -> Parameters {
    Parameters { do_sample: Some(true), ..Parameters::default() }
}

fn ensure(holds: bool, why: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::validation(why)) }
}

fn within<T: PartialOrd + Debug>(name: &str, given: Option<T>, range: impl RangeBounds<T>, rule: &str) -> Result<()> {
    given.map_or(Ok(()), |value| ensure(range.contains(&value), format!("`{name}` must be {rule}. Given: {value:?}")))
}

fn count_within(name: &str, given: Option<i64>, least: i64, most: i64) -> Result<()> {
    within(name, given, least..=most, &format!(">= {least} and <= {most}"))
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
        within("max_new_tokens", self.max_new_tokens, 1.., "strictly positive")?;
        count_within("top_k", self.top_k, 1, i32::MAX.into())?;
        count_within("truncate", self.truncate, 1, max_input)?;
        count_within("best_of", self.best_of, 1, MAX_BEST_OF)?;
        count_within("top_n_tokens", self.top_n_tokens, 0, MAX_TOP_N_TOKENS)?;
        let stops = self.stop.as_deref().unwrap_or_default();
        within("stop", Some(stops.len()), ..=MAX_STOP_SEQUENCES, &format!("at most {MAX_STOP_SEQUENCES} sequences"))?;
        for stop in stops {
            let rule = format!("sequences of 1 to {MAX_STOP_CHARS} characters");
            within("stop", Some(stop.chars().count()), 1..=MAX_STOP_CHARS, &rule)?;
        }
        if self.best_of > Some(1) {
            ensure(self.samples(), "you must use sampling when `best_of` is > 1")?;
            ensure(self.seed.is_none(), "`seed` must not be set when `best_of` > 1")?;
            ensure(!is_streamed, "`best_of` != 1 is not supported when streaming tokens")?;
        }
        let streams_input_details = is_streamed && self.decoder_input_details == Some(true);
        ensure(!streams_input_details, "`decoder_input_details` == true is not supported when streaming tokens")?;
        if let Some(given) = self.typical_p {
            return Err(Error::validation(format!("`typical_p` is not supported. Given: {given:?}")));
        }
        ensure(self.watermark != Some(true), "`watermark` is not supported. Given: true")
    }

    /// Returns the task id of the adapter. Only a name that the operator has given counts, and never a path.
    fn lora_task_id(&self, server: &ServerInfo) -> Result<Option<u64>> {
        let Some(name) = &self.adapter_id else { return Ok(None) };
        server.adapters.get(name).map(|&task_id| Some(task_id)).ok_or_else(|| {
            let known: Vec<_> = server.adapters.keys().collect();
            Error::validation(format!("`adapter_id` '{name:.200}' is not one of this server's: {known:?}"))
        })
    }

    /// Returns how tokens are drawn after the decoder's input. A seed is drawn here, because the reply reports it.
    fn sampling(&self, context_len: usize) -> Sampling {
        // The executor subtracts penalties after dividing by the temperature, and TGI before.
        let divisor = self.temperature.filter(|&temperature| temperature >= MIN_TEMPERATURE).unwrap_or(1.0);
        Sampling {
            top_k: self.top_k.map(|k| k as u32),
            top_p: self.top_p.or(self.samples().then_some(1.0)),
            seed: self.samples().then(|| self.seed.unwrap_or_else(|| fastrand::u64(..1 << 63))),
            temperature: self.temperature,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty.map(|penalty| penalty / divisor),
            prompt_ignore_length: Some(context_len as u32),
            ..Sampling::default()
        }
    }

    /// Returns the most tokens to generate. Without `max_new_tokens`, that is as many as fit the model and the reply.
    fn max_tokens(&self, context_len: i64, max_total: i64, max_reply_bytes: i64) -> Result<i64> {
        let (asked, room) = (self.max_new_tokens.unwrap_or(1), max_total - context_len);
        let rule = format!("<= {room}, so that it and the decoder's input have at most {max_total} tokens");
        within("max_new_tokens", Some(asked), ..=room, &rule)?;

        let (best_of, top_n) = (self.best_of.unwrap_or(1), self.top_n_tokens.unwrap_or(0));
        let num_prefill = if self.decoder_input_details == Some(true) { context_len } else { 0 };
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
        let fitting = room.min((max_reply_bytes - prefill_bytes) / step_bytes);
        Ok(self.max_new_tokens.unwrap_or(fitting))
    }
}

impl Body {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let json = json.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(json);
        // serde would also take an array of the fields in order.
        ensure(json.trim_ascii_start().starts_with(b"{"), "the body must be a JSON object")?;
        Json::from_bytes(json)
            .map(|Json(body)| body)
            .map_err(|why| Error::validation(format!("{:.1000}", why.body_text())))
    }

    /// Checks the body, and returns the executor's request for each of its `best_of` sequences.
    ///
    /// It tokenizes, which can take long enough to need a thread of its own.
    pub fn to_requests(
        &self,
        backend: &Backend,
        is_streamed: bool,
        max_reply_bytes: u32,
    ) -> Result<Vec<ExtendedRequest>> {
        let (given, model) = (&self.parameters, backend.client.hello());
        let max_total = i64::from(model.max_seq_len);
        given.check(max_total - 1, is_streamed)?;
        let mut request = ExtendedRequest::default();
        request.lora_task_id = given.lora_task_id(backend.client.info())?;
        request.guide = given.grammar.as_ref().map(Grammar::to_guide).transpose()?;

        let prompt = self.prompt(backend)?;
        let (encoder_input, context) = match model.decoder_start_token_id {
            Some(start) => (Some(prompt), vec![start]),
            None => (None, prompt),
        };
        request.base = Request {
            max_tokens: given.max_tokens(context.len() as i64, max_total, max_reply_bytes.into())? as u32,
            input_token_ids: context,
            encoder_input_token_ids: encoder_input,
            output: Some(Output {
                return_log_probs: true,
                top_log_probs: given.top_n_tokens.unwrap_or(0) as u32,
                return_prompt_log_probs: given.decoder_input_details == Some(true),
            }),
            end_id: Some(model.eos_token_ids.clone()),
            ..Request::default()
        };
        let mut requests = vec![request; given.best_of.unwrap_or(1) as usize];
        for Request { sampling, input_token_ids, .. } in requests.iter_mut().map(|each| &mut each.base) {
            *sampling = Some(given.sampling(input_token_ids.len()));
        }
        Ok(requests)
    }

    /// Returns the tokens of `inputs`. An encoder's may fill the model's length, since no output follows them.
    fn prompt(&self, backend: &Backend) -> Result<Vec<u32>> {
        ensure(!self.inputs.is_empty(), "`inputs` cannot be empty")?;
        let model = backend.client.hello();
        let limit = model.max_seq_len as usize + usize::from(model.decoder_start_token_id.is_some());
        let tokens = match self.parameters.truncate {
            Some(kept) => backend.encoder.last(&self.inputs, kept as usize)?,
            None => backend.encoder.whole(&self.inputs, limit)?,
        };
        ensure(!tokens.is_empty(), "`inputs` has no tokens")?;
        Ok(tokens)
    }
}
