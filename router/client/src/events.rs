//! The stream of one request's events, and the choice of what they are.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use tokio::sync::mpsc;

use crate::connection::{Arrival, gone, is_last};
use crate::wire::Frame;
use crate::{Client, Error, Outcome, Result, Token};

/// Chooses which events a request gets, and so their type.
pub struct Reply<T> {
    /// Its name in the protocol, unless it is the default.
    pub(crate) name: Option<&'static str>,
    pub(crate) read: fn(Frame) -> Result<T>,
}

impl Reply<Token> {
    /// An event for each token. Beams and pooling cannot have this.
    pub const TOKENS: Self = Self { name: None, read: read_token };

    /// The reply of [`Client::generate`], whose callers expect [`Error::Failed`] for any request that was taken.
    pub(crate) const PLAIN_TOKENS: Self = Self { name: None, read: read_plain_token };
}

impl Reply<Outcome> {
    /// A result for each step.
    pub const RESULTS: Self = Self { name: Some("results"), read: read_outcome };

    /// A result for each sequence, when it has ended.
    pub const FINAL: Self = Self { name: Some("final"), read: read_outcome };
}

fn read_token(frame: Frame) -> Result<Token> {
    if let Frame::Token(token) = frame { Ok(token) } else { Err(failure(frame)) }
}

fn read_plain_token(frame: Frame) -> Result<Token> {
    if let Frame::Failed { message, .. } = frame { Err(Error::Failed(message)) } else { read_token(frame) }
}

fn read_outcome(frame: Frame) -> Result<Outcome> {
    if let Frame::Result(outcome) = frame { Ok(*outcome) } else { Err(failure(frame)) }
}

fn failure(frame: Frame) -> Error {
    match frame {
        Frame::Failed { message, is_refusal: true, .. } => Error::invalid(message),
        Frame::Failed { message, .. } => Error::Failed(message),
        other => other.unexpected(),
    }
}

/// Yields a request's tokens.
pub type Tokens = Events<Token>;

/// Yields a request's events, up to the final one or an error. Dropping it cancels the request.
pub struct Events<T> {
    id: u64,
    arrivals: mpsc::UnboundedReceiver<Arrival>,
    read: fn(Frame) -> Result<T>,
    client: Client,
    has_ended: bool,
}

impl<T> Events<T> {
    pub(crate) fn new(id: u64, arrivals: mpsc::UnboundedReceiver<Arrival>, reply: &Reply<T>, client: Client) -> Self {
        Self { id, arrivals, read: reply.read, client, has_ended: false }
    }

    /// Ends the request. Unlike dropping the stream, this leaves its last events to be read.
    pub fn cancel(&self) {
        self.client.cancel(self.id, None);
    }

    /// Ends one of the request's sequences. The others go on.
    pub fn cancel_sequence(&self, sequence_index: u32) {
        self.client.cancel(self.id, Some(sequence_index));
    }
}

impl<T> Stream for Events<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let event = ready!(self.arrivals.poll_recv(context)).map_or_else(|| Err(gone(())), |(_, event)| event);
        self.has_ended = is_last(&event);
        Poll::Ready(Some(event.and_then(self.read)))
    }
}

impl<T> Drop for Events<T> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.cancel();
        }
    }
}
