use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::bytes::Bytes;

use crate::connection::{self, Caller, Command, is_last};
use crate::frames::{CallFrame, Frame, Submission, VERSION};
use crate::{Error, ErrorKind, Hello, Request, Result, Stats, Step, Token};

/// A connection to the server, which its clones share. It closes when the last of them and of their streams is dropped.
#[derive(Clone)]
pub struct Client {
    commands: mpsc::UnboundedSender<Command>,
    hello: Arc<Hello>,
    last_id: Arc<AtomicU64>,
}

impl Client {
    /// Connects to the socket at this path, and returns once the server's model is ready.
    pub async fn connect(path: impl AsRef<Path>) -> Result<Self> {
        Self::over(UnixStream::connect(path).await.map_err(|error| Error::Disconnected(error.to_string()))?).await
    }

    /// Does what `connect` does, over a socket that is already connected.
    pub async fn over(socket: UnixStream) -> Result<Self> {
        let (commands, inbox) = mpsc::unbounded_channel();
        tokio::spawn(connection::run(socket, inbox));
        match call(&commands, CallFrame::Hello { version: VERSION }).await? {
            Frame::Hello(hello) => Ok(Self { commands, hello: Arc::new(hello), last_id: Arc::default() }),
            other => Err(unexpected(other)),
        }
    }

    /// Returns the server's greeting, which describes the model and its limits.
    pub fn hello(&self) -> &Hello {
        &self.hello
    }

    /// Starts a request at once, and returns its tokens. If the server refuses it, the error is the only item.
    pub fn generate(&self, request: Request) -> Tokens {
        let (sender, steps) = mpsc::unbounded_channel();
        Tokens { id: self.submit(request, sender), steps, client: self.clone(), has_ended: false }
    }

    /// Returns the server's tokenizer, as the text of a `tokenizer.json`.
    pub async fn tokenizer(&self) -> Result<String> {
        match call(&self.commands, CallFrame::Tokenizer).await? {
            Frame::Tokenizer { json } => Ok(json),
            other => Err(unexpected(other)),
        }
    }

    /// Returns the stats of the newest step, or `None` before the first step.
    pub async fn stats(&self) -> Result<Option<Stats>> {
        match call(&self.commands, CallFrame::Stats).await? {
            Frame::Stats { stats } => Ok(stats),
            other => Err(unexpected(other)),
        }
    }

    pub async fn is_healthy(&self) -> bool {
        call(&self.commands, CallFrame::Health).await == Ok(Frame::Health { healthy: true })
    }

    /// Returns when the connection is over.
    pub async fn closed(&self) {
        self.commands.closed().await
    }

    /// Sends a request, and returns its id. Whatever happens, `steps` gets exactly one final token or error for it.
    pub(crate) fn submit(&self, request: Request, steps: mpsc::UnboundedSender<Step>) -> u64 {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let frame = encode(&CallFrame::Enqueue { requests: vec![Submission { id, request }] });
        let sent = if frame.len() > self.hello.max_frame_bytes {
            // The server would close the connection, and the other requests with it.
            let message =
                format!("the request takes {} bytes; the limit is {}", frame.len(), self.hello.max_frame_bytes);
            Err(Error::Refused { kind: ErrorKind::Invalid, message })
        } else {
            self.commands.send((frame, Caller::Request(id, steps.clone()))).map_err(gone)
        };
        if let Err(error) = sent {
            let _ = steps.send((id, Err(error)));
        }
        id
    }

    pub(crate) fn cancel(&self, id: u64) {
        let _ = self.commands.send((encode(&CallFrame::Cancel { id }), Caller::Nobody));
    }
}

/// Yields a request's tokens, up to the final one or an error. Dropping it cancels the request.
pub struct Tokens {
    id: u64,
    steps: mpsc::UnboundedReceiver<Step>,
    client: Client,
    has_ended: bool,
}

impl Stream for Tokens {
    type Item = Result<Token>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let step = ready!(self.steps.poll_recv(context)).unwrap_or((self.id, Err(gone(()))));
        self.has_ended = is_last(&step);
        Poll::Ready(Some(step.1))
    }
}

impl Drop for Tokens {
    fn drop(&mut self) {
        if !self.has_ended {
            self.client.cancel(self.id);
        }
    }
}

async fn call(commands: &mpsc::UnboundedSender<Command>, call: CallFrame) -> Result<Frame> {
    let (caller, reply) = oneshot::channel();
    commands.send((encode(&call), Caller::Waiting(caller))).map_err(gone)?;
    reply.await.map_err(gone)?
}

fn encode(call: &CallFrame) -> Bytes {
    rmp_serde::to_vec_named(call).expect("every call has a MessagePack form").into()
}

fn gone<T>(_: T) -> Error {
    Error::Disconnected("it has ended".into())
}

fn unexpected(frame: Frame) -> Error {
    Error::Disconnected(format!("it replied {frame:?}"))
}
