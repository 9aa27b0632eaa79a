//! What a client may send or ask for. `docs/router.md` says what it gets past each limit.

use std::time::Duration;

use clap::value_parser;

pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const MAX_HEADERS: usize = 256;
pub const MAX_BODY_BYTES: usize = 2 << 20;
pub const MAX_BEST_OF: i64 = 2;
pub const MAX_STOP_SEQUENCES: usize = 4;
pub const MAX_STOP_CHARS: usize = 1000;
pub const MAX_TOP_N_TOKENS: i64 = 5;
/// Or twice the model's length: clients count tokens to learn how far a text is over that.
pub const MAX_COUNTED_TOKENS: usize = 1 << 17;
/// So many prompts of over `LONG_PROMPT_BYTES` are tokenized at once.
pub const MAX_LONG_PROMPTS: usize = 2;
pub const LONG_PROMPT_BYTES: usize = 16 << 10;

/// For the listener, the executor's socket, the runtime and the standard streams.
const SPARE_DESCRIPTORS: u64 = 32;

/// Holds the limits that the operator can set.
#[derive(Clone, Copy, clap::Args)]
pub struct Limits {
    /// Further requests get a 429
    #[arg(long, default_value_t = 128)]
    pub max_concurrent_requests: u32,
    /// A further one takes the place of the one that has waited longest for its client
    #[arg(long, default_value_t = 8192, value_parser = value_parser!(u32).range(2..))]
    pub max_connections: u32,
    /// To send a request's head, to send its body, or to read more of a reply
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub client_timeout_seconds: u32,
    /// Of all the bodies that are being received, past the first 64 KiB of each
    #[arg(long, default_value_t = 256 << 20)]
    pub max_upload_bytes: u32,
    /// A request whose reply could be larger gets a 422
    #[arg(long, default_value_t = 64 << 20)]
    pub max_reply_bytes: u32,
}

impl Limits {
    pub fn client_timeout(&self) -> Duration {
        Duration::from_secs(self.client_timeout_seconds.into())
    }

    /// Raises the process's limit on open files as far as it can, and lowers these limits to fit it.
    ///
    /// Running requests never get all the connections, so that `/health` can always have one.
    pub fn fit_to_system(self) -> std::io::Result<Self> {
        let available = rlimit::increase_nofile_limit(u64::from(self.max_connections) + SPARE_DESCRIPTORS)?;
        let max_connections = available.saturating_sub(SPARE_DESCRIPTORS).clamp(2, self.max_connections.into()) as u32;
        let max_concurrent_requests = self.max_concurrent_requests.min(max_connections - max_connections.div_ceil(8));
        Ok(Self { max_connections, max_concurrent_requests, ..self })
    }
}
