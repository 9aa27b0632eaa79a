//! The frames that the client itself sends and reads. They are private, so they can grow with the protocol.

use std::collections::BTreeMap;
use std::ops::Not;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    BeamSearch, Error, ErrorKind, ExtendedRequest, Guide, IterationStats, KvEvent, Outcome, Output, Pooling, Request,
    Result, Sampling, ServerInfo, Token,
};

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Call {
    Hello { version: u32 },
    Enqueue { requests: Vec<Submission> },
    Cancel { id: u64, sequence_index: Option<u32> },
    Tokenizer,
    Stats,
    Health,
    Subscribe,
}

/// One request of an `enqueue` call. What is unset is left out, so an older server refuses only what it lacks.
#[skip_serializing_none]
#[derive(Serialize)]
pub struct Submission {
    id: u64,
    #[serde(flatten)]
    base: Request,
    reply: Option<&'static str>,
    sampling: Option<SamplingMap>,
    output: Option<OutputMap>,
    embedding_bias: Option<BTreeMap<u32, f32>>,
    guide: Option<Guide>,
    lora_task_id: Option<u64>,
    draft_tokens: Option<Vec<u32>>,
    pooling: Option<Pooling>,
    #[serde(skip_serializing_if = "Not::not")]
    return_all_generated_tokens: bool,
    #[serde(skip_serializing_if = "Not::not")]
    incremental: bool,
}

#[derive(Default, PartialEq, Serialize)]
struct SamplingMap {
    #[serde(flatten)]
    base: Option<Sampling>,
    #[serde(flatten)]
    beams: Option<BeamSearch>,
}

#[derive(Default, PartialEq, Serialize)]
struct OutputMap {
    #[serde(flatten)]
    base: Option<Output>,
    #[serde(skip_serializing_if = "Not::not")]
    exclude_input_from_output: bool,
    #[serde(skip_serializing_if = "Not::not")]
    return_perf_metrics: bool,
}

impl Submission {
    pub fn new(id: u64, request: ExtendedRequest, reply: Option<&'static str>) -> Result<Self> {
        let mut base = request.base;
        if base.embedding_bias.is_some() && request.sparse_bias.is_some() {
            return Err(Error::invalid("embedding_bias and sparse_bias are both set; give one of them"));
        }
        let sampling = SamplingMap { base: base.sampling.take(), beams: request.beams };
        let output = OutputMap {
            base: base.output.take(),
            exclude_input_from_output: request.exclude_input_from_output,
            return_perf_metrics: request.return_perf_metrics,
        };
        Ok(Self {
            id,
            base,
            reply,
            sampling: unless_default(sampling),
            output: unless_default(output),
            embedding_bias: request.sparse_bias,
            guide: request.guide,
            lora_task_id: request.lora_task_id,
            draft_tokens: request.draft_tokens,
            pooling: request.pooling,
            return_all_generated_tokens: request.return_all_generated_tokens,
            incremental: request.incremental,
        })
    }
}

fn unless_default<T: Default + PartialEq>(map: T) -> Option<T> {
    (map != T::default()).then_some(map)
}

/// What the server sends: replies, and between them the events of requests.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Frame {
    Hello(Box<ServerInfo>),
    Ok,
    Tokenizer {
        json: String,
    },
    Stats {
        stats: Option<Box<IterationStats>>,
    },
    Health {
        healthy: bool,
    },
    Subscribed {
        tokens_per_block: u32,
    },
    #[serde(rename = "kv_events")]
    KvEvents {
        events: Vec<KvEvent>,
    },
    Error {
        kind: ErrorKind,
        message: String,
    },
    Token(Token),
    Result(Box<Outcome>),
    Failed {
        id: u64,
        message: String,
        #[serde(default)]
        is_refusal: bool,
    },
}

impl Frame {
    /// Returns the error for a frame that the protocol does not allow where it has come.
    pub fn unexpected(self) -> Error {
        Error::Disconnected(format!("it replied {self:?}"))
    }
}
