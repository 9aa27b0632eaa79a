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

mod client;
mod connection;
pub mod frames;
mod looper;

pub use client::{Client, Tokens};
pub use frames::{ErrorKind, FinishReason, Hello, Output, Request, Sampling, Stats, Token};
pub use looper::Looper;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A call was turned down, and nothing came of it.
    #[error("{message}")]
    Refused { kind: ErrorKind, message: String },
    /// A request was taken, and has failed.
    #[error("{0}")]
    Failed(String),
    /// The connection is over, and with it all its requests.
    #[error("no connection to the executor: {0}")]
    Disconnected(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// A request's id, with its next token or the error that ends it.
pub type Step = (u64, Result<Token>);
