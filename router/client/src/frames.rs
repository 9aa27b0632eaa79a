//! The protocol's messages, as far as a router that streams tokens needs them. `docs/ipc.md` specifies them.
//!
//! Programs write these types as literals and match them exhaustively, so they get no more fields or variants.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub const VERSION: u32 = 1;

/// What a client sends. Each call gets one reply, in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum CallFrame {
    Hello { version: u32 },
    Enqueue { requests: Vec<Submission> },
    Cancel { id: u64 },
    Tokenizer,
    Stats,
    Health,
}

/// Another name for [`CallFrame`], which programs may have imported.
pub use CallFrame as Call;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub id: u64,
    #[serde(flatten)]
    pub request: Request,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub input_token_ids: Vec<u32>,
    pub max_tokens: u32,
    pub sampling: Option<Sampling>,
    pub output: Option<Output>,
    /// The tokens that end a sequence. There are none by default, so pass the model's own, which [`Hello`] has.
    pub end_id: Option<Vec<u32>>,
    pub stop_words: Option<Vec<Vec<u32>>>,
    pub bad_words: Option<Vec<Vec<u32>>>,
    pub embedding_bias: Option<Vec<f32>>,
    pub logits_post_processor_name: Option<String>,
    pub priority: Option<f64>,
    pub allotted_time_ms: Option<f64>,
    pub cache_salt_id: Option<u64>,
    /// The input of a model that has an encoder, whose `input_token_ids` are then the start of its output.
    pub encoder_input_token_ids: Option<Vec<u32>>,
}

/// Says how tokens are drawn. With neither `top_k` nor `top_p`, decoding is greedy.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub top_k: Option<u32>,
    pub top_p: Option<f64>,
    pub top_p_min: Option<f64>,
    pub top_p_reset_ids: Option<u32>,
    pub top_p_decay: Option<f64>,
    pub seed: Option<u64>,
    pub temperature: Option<f64>,
    pub min_tokens: Option<u32>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub no_repeat_ngram_size: Option<u32>,
    pub num_return_sequences: Option<u32>,
    pub min_p: Option<f64>,
    pub prompt_ignore_length: Option<u32>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Output {
    pub return_log_probs: bool,
    pub top_log_probs: u32,
    pub return_prompt_log_probs: bool,
}

/// What the server sends: replies, and between them the events of requests.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Frame {
    Hello(Hello),
    Ok,
    Tokenizer { json: String },
    Stats { stats: Option<Stats> },
    Health { healthy: bool },
    Error { kind: ErrorKind, message: String },
    Token(Token),
    Failed { id: u64, message: String },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub release: String,
    pub model: String,
    pub device: String,
    pub dtype: String,
    pub vocab_size: u32,
    /// The most tokens that a prompt and its output may have together.
    pub max_seq_len: u32,
    pub eos_token_ids: Vec<u32>,
    pub max_frame_bytes: usize,
    pub max_open_sequences: usize,
    /// The token that begins the output. It is given only for a model that has an encoder.
    pub decoder_start_token_id: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Stats {
    pub iter: u64,
    pub iter_latency_ms: f64,
    pub num_active_requests: u32,
    pub num_queued_requests: u32,
    pub kv_cache_stats: CacheStats,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct CacheStats {
    pub max_num_blocks: u64,
    pub used_num_blocks: u64,
    pub tokens_per_block: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ErrorKind {
    Protocol,
    Invalid,
    Unsupported,
    Overloaded,
    #[serde(other)]
    Unavailable,
}

/// One generated token. The end token that stops a sequence is one too.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Token {
    /// The id of the request.
    pub id: u64,
    /// The token's id. It is absent only where a cancel or a timeout ends the sequence.
    pub token: Option<u32>,
    pub log_prob: Option<f64>,
    pub sequence_index: u32,
    pub finish_reason: FinishReason,
    /// Whether this ends the whole request.
    pub is_final: bool,
    /// The likeliest tokens, best first.
    pub top_log_probs: Vec<(u32, f64)>,
    /// The prompt's log probs, sent with a sequence's first token. The first is `None`, since nothing predicts it.
    pub prompt_log_probs: Vec<Option<f64>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    #[default]
    NotFinished,
    EndId,
    StopWords,
    Length,
    TimedOut,
    Cancelled,
}
