//! All that the executor reports about a step.

use serde::{Deserialize, Serialize};

use crate::frames::{CacheStats, Stats};

/// Describes one step of the executor. It counts all clients' requests.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct IterationStats {
    pub timestamp: String,
    pub iter: u64,
    pub iter_latency_ms: f64,
    pub new_active_requests_queue_latency_ms: f64,
    pub num_new_active_requests: u32,
    pub num_active_requests: u32,
    pub num_queued_requests: u32,
    pub num_completed_requests: u32,
    pub max_num_active_requests: u32,
    pub gpu_mem_usage: u64,
    pub cpu_mem_usage: u64,
    pub pinned_mem_usage: u64,
    pub kv_cache_stats: Option<KvCacheStats>,
    pub cross_kv_cache_stats: Option<KvCacheStats>,
    pub static_batching_stats: Option<StaticBatchingStats>,
    pub inflight_batching_stats: Option<InflightBatchingStats>,
    pub specdec_stats: Option<SpecDecodingStats>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct KvCacheStats {
    pub max_num_blocks: u64,
    /// A block that only holds a reusable prefix counts as free.
    pub free_num_blocks: u64,
    pub used_num_blocks: u64,
    pub tokens_per_block: u32,
    pub alloc_total_blocks: u64,
    pub alloc_new_blocks: u64,
    pub reused_blocks: u64,
    pub missed_blocks: u64,
    pub cache_hit_rate: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StaticBatchingStats {
    pub num_scheduled_requests: u32,
    pub num_context_requests: u32,
    pub num_ctx_tokens: u32,
    pub num_gen_tokens: u32,
    pub empty_gen_slots: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct InflightBatchingStats {
    pub num_scheduled_requests: u32,
    pub num_context_requests: u32,
    pub num_gen_requests: u32,
    pub num_paused_requests: u32,
    pub num_ctx_tokens: u32,
    pub micro_batch_id: u32,
    pub avg_num_decoded_tokens_per_iter: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SpecDecodingStats {
    pub num_draft_tokens: u64,
    pub num_accepted_tokens: u64,
    pub num_requests_with_draft_tokens: u32,
    pub acceptance_length: f64,
    pub iter_latency_ms: f64,
    pub draft_overhead: f64,
}

impl From<IterationStats> for Stats {
    fn from(all: IterationStats) -> Self {
        let IterationStats { iter, iter_latency_ms, num_active_requests, num_queued_requests, .. } = all;
        let KvCacheStats { max_num_blocks, used_num_blocks, tokens_per_block, .. } =
            all.kv_cache_stats.unwrap_or_default();
        let kv_cache_stats = CacheStats { max_num_blocks, used_num_blocks, tokens_per_block };
        Self { iter, iter_latency_ms, num_active_requests, num_queued_requests, kv_cache_stats }
    }
}
