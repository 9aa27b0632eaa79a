//! A request with all the options that the protocol has.
//!
//! [`Request`] and its parts can get no more fields, since programs write them as literals. These types can.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::Request;

/// Holds a [`Request`] and its further options. Make one with `from`, and then set them with the `with_` methods.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ExtendedRequest {
    #[serde(flatten)]
    pub base: Request,
    pub beams: Option<BeamSearch>,
    pub guide: Option<Guide>,
    pub lora_task_id: Option<u64>,
    pub draft_tokens: Option<Vec<u32>>,
    pub sparse_bias: Option<BTreeMap<u32, f32>>,
    pub pooling: Option<Pooling>,
    pub exclude_input_from_output: bool,
    pub return_all_generated_tokens: bool,
    pub return_perf_metrics: bool,
    pub incremental: bool,
}

impl From<Request> for ExtendedRequest {
    fn from(base: Request) -> Self {
        Self { base, ..Self::default() }
    }
}

impl ExtendedRequest {
    /// Searches with beams. They can change anywhere, so the reply must be results and not tokens.
    pub fn with_beams(self, beams: BeamSearch) -> Self {
        Self { beams: Some(beams), ..self }
    }

    /// Holds the output to a schema, a regular expression or a grammar.
    pub fn with_guide(self, guide: Guide) -> Self {
        Self { guide: Some(guide), ..self }
    }

    /// Runs with one of the server's adapters. [`ServerInfo::adapters`](crate::ServerInfo::adapters) has their ids.
    pub fn with_lora_task_id(self, task_id: u64) -> Self {
        Self { lora_task_id: Some(task_id), ..self }
    }

    /// Gives a guess at the start of the output. A good one saves steps, and none changes the output.
    pub fn with_draft_tokens(self, tokens: Vec<u32>) -> Self {
        Self { draft_tokens: Some(tokens), ..self }
    }

    /// Adds to the logits of these token ids. It does not go with the request's dense `embedding_bias`.
    pub fn with_sparse_bias(self, bias: impl IntoIterator<Item = (u32, f32)>) -> Self {
        Self { sparse_bias: Some(bias.into_iter().collect()), ..self }
    }

    /// Asks for an embedding or scores in place of tokens, so the reply must be results.
    pub fn with_pooling(self, pooling: Pooling) -> Self {
        Self { pooling: Some(pooling), ..self }
    }

    /// Leaves the prompt out of a result's `output_token_ids`.
    pub fn with_input_excluded(self) -> Self {
        Self { exclude_input_from_output: true, ..self }
    }

    /// Makes each step's result repeat all the tokens so far.
    pub fn with_all_generated_tokens(self) -> Self {
        Self { return_all_generated_tokens: true, ..self }
    }

    /// Adds the request's times, cache use and drafts to its results.
    pub fn with_perf_metrics(self) -> Self {
        Self { return_perf_metrics: true, ..self }
    }

    /// Leaves out of each result the log probs that earlier ones have brought. Those of beams stay whole.
    pub fn with_incremental_log_probs(self) -> Self {
        Self { incremental: true, ..self }
    }
}

/// Says what the output must match.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", content = "text", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Guide {
    /// Any JSON.
    Json,
    JsonSchema(String),
    Regex(String),
    /// GBNF or Lark.
    EbnfGrammar(String),
}

/// Holds the settings of a beam search. The sampling's `num_return_sequences` says how many beams come back.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BeamSearch {
    pub beam_width: u32,
    pub length_penalty: Option<f64>,
    pub early_stopping: Option<u32>,
    pub beam_search_diversity_rate: Option<f64>,
}

impl BeamSearch {
    pub fn new(beam_width: u32) -> Self {
        Self { beam_width, length_penalty: None, early_stopping: None, beam_search_diversity_rate: None }
    }
}

/// Says how a text's hidden states become one vector. The default does as the checkpoint says.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pooling {
    /// Keeps the first of an embedding's numbers, before it is normalised.
    pub dimensions: Option<u32>,
    pub normalize: Option<bool>,
    /// If false, scores are the classifier's logits.
    pub use_activation: Option<bool>,
    /// By token: which text of a pair it belongs to.
    pub token_type_ids: Option<Vec<u32>>,
    /// The model reads these first tokens, and pooling leaves them out.
    pub num_skipped_tokens: Option<u32>,
}
