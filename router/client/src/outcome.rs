//! The `result` event, which has whole sequences, beams or an embedding.

use std::time::Duration;

use indexmap::IndexMap;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::FinishReason;

/// The log probs of the likeliest tokens by their ids, best first.
pub type TopLogProbs = IndexMap<u32, f64>;

/// One result of a request. The outer lists have an entry for each beam, or just one without beams.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Outcome {
    /// The id of the request.
    pub id: u64,
    pub output_token_ids: Vec<Vec<u32>>,
    pub finish_reasons: Vec<FinishReason>,
    pub end_tokens: Vec<Option<EndToken>>,
    pub decoding_iter: u32,
    /// Whether this ends the whole request.
    pub is_final: bool,
    pub sequence_index: u32,
    pub is_sequence_final: bool,
    pub cum_log_probs: Option<Vec<f64>>,
    pub log_probs: Option<Vec<Vec<f64>>>,
    pub top_log_probs: Option<Vec<Vec<TopLogProbs>>>,
    /// The first is `None`, here and in `prompt_top_log_probs`, since nothing predicts it.
    pub prompt_log_probs: Option<Vec<Option<f64>>>,
    pub prompt_top_log_probs: Option<Vec<Option<TopLogProbs>>>,
    pub request_perf_metrics: Option<PerfMetrics>,
    pub pooled_output: Option<Vec<f64>>,
    /// The tokens so far over their steps. It is `None` where that is 1, as it is until a draft is accepted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub avg_decoded_tokens_per_iter: Option<f64>,
}

/// The end token that stopped a sequence, which `output_token_ids` leaves out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EndToken {
    pub token_id: u32,
    pub log_prob: f64,
    pub top_log_probs: Option<TopLogProbs>,
}

/// Holds one request's times, cache use and drafts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PerfMetrics {
    pub timing_metrics: TimingMetrics,
    pub kv_cache_metrics: KvCacheMetrics,
    pub speculative_decoding: SpeculativeDecodingMetrics,
    pub first_iter: Option<u64>,
    pub last_iter: Option<u64>,
    pub iter: Option<u64>,
}

/// Holds the times of a request's events, on the server's monotonic clock. One that is still to come is zero.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TimingMetrics {
    #[serde(deserialize_with = "duration")]
    pub arrival_time: Duration,
    #[serde(deserialize_with = "duration")]
    pub first_scheduled_time: Duration,
    #[serde(deserialize_with = "duration")]
    pub first_token_time: Duration,
    #[serde(deserialize_with = "duration")]
    pub last_token_time: Duration,
    #[serde(deserialize_with = "duration")]
    pub kv_cache_transfer_start: Duration,
    #[serde(deserialize_with = "duration")]
    pub kv_cache_transfer_end: Duration,
    pub kv_cache_size: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KvCacheMetrics {
    pub num_total_allocated_blocks: u64,
    pub num_new_allocated_blocks: u64,
    pub num_reused_blocks: u64,
    pub num_missed_blocks: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SpeculativeDecodingMetrics {
    pub acceptance_rate: f64,
    pub total_accepted_draft_tokens: u64,
    pub total_draft_tokens: u64,
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    parse_duration(&text).ok_or_else(|| D::Error::custom(format!("{text:?} is no duration")))
}

/// Reads an ISO 8601 duration as the server writes it, in days and seconds: `P2DT3.5S`.
fn parse_duration(text: &str) -> Option<Duration> {
    let rest = text.strip_prefix('P')?;
    let (days, time) = rest.split_once('D').unwrap_or(("0", rest));
    let seconds = if time.is_empty() { "0" } else { time.strip_prefix('T')?.strip_suffix('S')? };
    Duration::try_from_secs_f64(days.parse::<f64>().ok()? * 86_400.0 + seconds.parse::<f64>().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_has_days_or_seconds_or_both() {
        let seconds = ["P0D", "PT3.5S", "P2D", "P1DT0.25S"].map(|text| parse_duration(text).unwrap().as_secs_f64());
        assert_eq!(seconds, [0.0, 3.5, 172_800.0, 86_400.25]);
        assert_eq!(["", "-P1D", "PT1H", "PT-1S"].map(parse_duration), [None; 4]);
    }
}
