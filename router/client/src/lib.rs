//! A client for `tokenloom serve --ipc PATH`.
//!
//! ```no_run
//! use futures_util::TryStreamExt;
//! use tokenloom_client::{Client, Request};
//!
//! # async fn example() -> tokenloom_client::Result<()> {
//! let client = Client::connect("/tmp/tokenloom.sock").await?;
//! let mut tokens = client.generate(Request { input_token_ids: vec![1, 2, 3], max_tokens: 16, ..Request::default() });
//! while let Some(step) = tokens.try_next().await? {
//!     println!("{:?}", step.token);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! An [`ExtendedRequest`] has the other options, and a [`Reply`] chooses between tokens and whole results:
//!
//! ```no_run
//! use futures_util::TryStreamExt;
//! use tokenloom_client::{BeamSearch, Client, ExtendedRequest, Reply, Request};
//!
//! # async fn example(client: Client, request: Request) -> tokenloom_client::Result<()> {
//! let request = ExtendedRequest::from(request).with_beams(BeamSearch::new(4)).with_input_excluded();
//! if let Some(outcome) = client.enqueue(request, Reply::FINAL).try_next().await? {
//!     println!("The best beam is {:?}", outcome.output_token_ids[0]);
//! }
//! # Ok(())
//! # }
//! ```

mod client;
mod connection;
mod events;
mod extended;
pub mod frames;
mod info;
pub mod kv_events;
mod looper;
pub mod outcome;
pub mod stats;
mod wire;

pub use client::Client;
pub use events::{Events, Reply, Tokens};
pub use extended::{BeamSearch, ExtendedRequest, Guide, Pooling};
pub use frames::{ErrorKind, FinishReason, Hello, Output, Request, Sampling, Stats, Token};
pub use info::{PoolingInfo, ServerInfo};
pub use kv_events::{KvChange, KvEvent, KvEvents};
pub use looper::Looper;
pub use outcome::Outcome;
pub use stats::IterationStats;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A call or a request was turned down.
    #[error("{message}")]
    Refused { kind: ErrorKind, message: String },
    /// A request was taken, and has failed.
    #[error("{0}")]
    Failed(String),
    /// The connection is over, and with it all its requests.
    #[error("no connection to the executor: {0}")]
    Disconnected(String),
}

impl Error {
    fn invalid(message: impl Into<String>) -> Self {
        Self::Refused { kind: ErrorKind::Invalid, message: message.into() }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// A request's id, with its next token or the error that ends it.
pub type Step = (u64, Result<Token>);
