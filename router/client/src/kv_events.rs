//! The changes of the server's KV cache, for a router that places requests by their prefix.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::Stream;
use serde::Deserialize;
use tokio::sync::mpsc;

use crate::Client;

/// Yields the changes of the KV cache until the connection is over. Those that are unread wait in memory.
pub struct KvEvents {
    tokens_per_block: u32,
    events: mpsc::UnboundedReceiver<KvEvent>,
    _client: Client, // keeps the connection open
}

impl KvEvents {
    pub(crate) fn new(tokens_per_block: u32, events: mpsc::UnboundedReceiver<KvEvent>, client: Client) -> Self {
        Self { tokens_per_block, events, _client: client }
    }

    /// Returns how many tokens a full block has.
    pub fn tokens_per_block(&self) -> u32 {
        self.tokens_per_block
    }
}

impl Stream for KvEvents {
    type Item = KvEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<KvEvent>> {
        self.events.poll_recv(context)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct KvEvent {
    /// Counts up by one. The events of a snapshot all have the id of the last event that it covers.
    pub event_id: u64,
    pub data: KvChange,
    /// How many positions the widest cache group reads.
    pub window_size: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(tag = "type")]
#[non_exhaustive]
pub enum KvChange {
    /// The cache is empty, whatever earlier events have said. A snapshot and a restart begin with this.
    #[serde(rename = "KVCacheCreatedData")]
    Created { num_blocks_per_cache_level: Vec<u64> },
    /// These blocks have become reusable. They follow the block `parent_hash`, or start a prompt.
    #[serde(rename = "KVCacheStoredData")]
    Stored { parent_hash: Option<u64>, blocks: Vec<StoredBlock>, salt_hash: Option<u64> },
    /// These blocks can no longer be reused.
    #[serde(rename = "KVCacheRemovedData")]
    Removed { block_hashes: Vec<u64> },
    /// A block's retention priority has changed.
    #[serde(rename = "KVCacheUpdatedData")]
    Updated { block_hash: u64, priority: Option<Diff> },
    /// A kind of change that a later release has added.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct StoredBlock {
    pub block_hash: u64,
    /// Fewer than a block holds, if a sequence ended in it.
    pub tokens: Vec<UniqueToken>,
    pub priority: u32,
    /// The task id of the adapter that computed it.
    pub lora_id: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct UniqueToken {
    pub token_id: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub struct Diff {
    pub old_value: u32,
    pub new_value: u32,
}
