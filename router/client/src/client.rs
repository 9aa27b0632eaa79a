use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::bytes::Bytes;

use crate::connection::{self, Caller, Command, Route, gone};
use crate::frames::VERSION;
use crate::wire::{Call, Frame, Submission};
use crate::{
    Error, Events, ExtendedRequest, Hello, IterationStats, KvEvents, Reply, Request, Result, ServerInfo, Stats, Tokens,
};

/// A connection to the server, which its clones share. It closes when the last of them and of their streams is dropped.
#[derive(Clone)]
pub struct Client {
    commands: mpsc::UnboundedSender<Command>,
    info: Arc<ServerInfo>,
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
        match call(&commands, Call::Hello { version: VERSION }).await? {
            Frame::Hello(info) => Ok(Self { commands, info: info.into(), last_id: Arc::default() }),
            other => Err(other.unexpected()),
        }
    }

    /// Returns the main part of the server's greeting, which describes the model and its limits.
    pub fn hello(&self) -> &Hello {
        &self.info.hello
    }

    /// Returns all of the server's greeting.
    pub fn info(&self) -> &ServerInfo {
        &self.info
    }

    /// Starts a request at once, and returns its tokens. If the server refuses it, the error is the only item.
    pub fn generate(&self, request: Request) -> Tokens {
        self.enqueue(request, Reply::PLAIN_TOKENS)
    }

    /// Starts a request with any options at once, and returns the events that `reply` asks for.
    ///
    /// A request that is itself at fault ends in [`Error::Refused`], even if only the model's worker finds that out.
    pub fn enqueue<T>(&self, request: impl Into<ExtendedRequest>, reply: Reply<T>) -> Events<T> {
        self.enqueue_all([request], reply).remove(0)
    }

    /// Starts requests as one call, which has one share of the batch. The server takes it whole or not at all.
    pub fn enqueue_all<T>(
        &self,
        requests: impl IntoIterator<Item = impl Into<ExtendedRequest>>,
        reply: Reply<T>,
    ) -> Vec<Events<T>> {
        let open = |request: ExtendedRequest| {
            let (id, (sender, arrivals)) = (self.next_id(), mpsc::unbounded_channel());
            ((request, (id, sender)), Events::new(id, arrivals, &reply, self.clone()))
        };
        let (requests, streams) = requests.into_iter().map(Into::into).map(open).unzip();
        self.submit(requests, &reply);
        streams
    }

    /// Returns the server's tokenizer, as the text of a `tokenizer.json`.
    pub async fn tokenizer(&self) -> Result<String> {
        match call(&self.commands, Call::Tokenizer).await? {
            Frame::Tokenizer { json } => Ok(json),
            other => Err(other.unexpected()),
        }
    }

    /// Returns the main stats of the newest step, or `None` before the first step.
    pub async fn stats(&self) -> Result<Option<Stats>> {
        Ok(self.iteration_stats().await?.map(Stats::from))
    }

    /// Returns all the stats of the newest step, or `None` before the first step.
    pub async fn iteration_stats(&self) -> Result<Option<IterationStats>> {
        match call(&self.commands, Call::Stats).await? {
            Frame::Stats { stats } => Ok(stats.map(|stats| *stats)),
            other => Err(other.unexpected()),
        }
    }

    /// Subscribes to the changes of the server's KV cache, which start with a snapshot. A connection can do so once.
    pub async fn kv_events(&self) -> Result<KvEvents> {
        let ((caller, reply), (subscriber, events)) = (oneshot::channel(), mpsc::unbounded_channel());
        self.commands.send((encode(&Call::Subscribe), Caller::Subscriber(caller, subscriber))).map_err(gone)?;
        match reply.await.map_err(gone)?? {
            Frame::Subscribed { tokens_per_block } => Ok(KvEvents::new(tokens_per_block, events, self.clone())),
            other => Err(other.unexpected()),
        }
    }

    pub async fn is_healthy(&self) -> bool {
        call(&self.commands, Call::Health).await == Ok(Frame::Health { healthy: true })
    }

    /// Returns when the connection is over.
    pub async fn closed(&self) {
        self.commands.closed().await
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Sends requests in one call. Whatever happens, each one's route gets exactly one final event or error.
    pub(crate) fn submit<T>(&self, requests: Vec<(ExtendedRequest, Route)>, reply: &Reply<T>) {
        let (submissions, routes): (Vec<_>, Vec<_>) =
            requests.into_iter().map(|(request, route)| (Submission::new(route.0, request, reply.name), route)).unzip();
        let sent = submissions.into_iter().collect::<Result<_>>().and_then(|requests| {
            let frame = self.within_limit(encode(&Call::Enqueue { requests }))?;
            self.commands.send((frame, Caller::Requests(routes.clone()))).map_err(gone)
        });
        if let Err(error) = sent {
            for (id, sender) in routes {
                let _ = sender.send((id, Err(error.clone())));
            }
        }
    }

    /// Refuses a frame for which the server would close the connection, and the other requests with it.
    fn within_limit(&self, frame: Bytes) -> Result<Bytes> {
        let limit = self.hello().max_frame_bytes;
        if frame.len() > limit {
            return Err(Error::invalid(format!("the request takes {} bytes; the limit is {limit}", frame.len())));
        }
        Ok(frame)
    }

    pub(crate) fn cancel(&self, id: u64, sequence_index: Option<u32>) {
        let _ = self.commands.send((encode(&Call::Cancel { id, sequence_index }), Caller::Nobody));
    }
}

async fn call(commands: &mpsc::UnboundedSender<Command>, call: Call) -> Result<Frame> {
    let (caller, reply) = oneshot::channel();
    commands.send((encode(&call), Caller::Waiting(caller))).map_err(gone)?;
    reply.await.map_err(gone)?
}

fn encode(call: &Call) -> Bytes {
    rmp_serde::to_vec_named(call).expect("every call has a MessagePack form").into()
}
