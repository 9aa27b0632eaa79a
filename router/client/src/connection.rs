//! The task that owns the socket, and knows who is waiting for what.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;

use futures_util::{SinkExt, StreamExt};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::bytes::Bytes;
use tokio_util::codec::LengthDelimitedCodec;

use crate::wire::Frame;
use crate::{Error, KvEvent, Result};

/// An encoded call, and who is waiting for its reply.
pub type Command = (Bytes, Caller);

/// A request's id, with its next event or the error that ends it.
pub type Arrival = (u64, Result<Frame>);

/// A request's id, and where its events go.
pub type Route = (u64, mpsc::UnboundedSender<Arrival>);

/// Says where a call's reply goes. For requests, only a refusal is passed on.
pub enum Caller {
    Waiting(oneshot::Sender<Result<Frame>>),
    Requests(Vec<Route>),
    /// Waits as `Waiting` does. If the call is accepted, the KV cache's events go to the channel from then on.
    Subscriber(oneshot::Sender<Result<Frame>>, mpsc::UnboundedSender<KvEvent>),
    Nobody,
}

#[derive(Default)]
struct Routes {
    callers: VecDeque<Caller>,
    requests: HashMap<u64, mpsc::UnboundedSender<Arrival>>,
    subscriber: Option<mpsc::UnboundedSender<KvEvent>>,
}

/// Sends calls and routes frames until the socket breaks or the last client is dropped. Then it fails every call and
/// request that is still open.
pub async fn run(socket: UnixStream, mut commands: mpsc::UnboundedReceiver<Command>) {
    let mut routes = Routes::default();
    let Err(cause) = relay(socket, &mut commands, &mut routes).await;
    commands.close();
    while let Some((_, caller)) = commands.recv().await {
        routes.add(caller);
    }
    let error = Error::Disconnected(cause.to_string());
    while !routes.callers.is_empty() {
        routes.reply(Err(error.clone()));
    }
    for (id, sender) in routes.requests {
        let _ = sender.send((id, Err(error.clone())));
    }
}

async fn relay(
    socket: UnixStream,
    commands: &mut mpsc::UnboundedReceiver<Command>,
    routes: &mut Routes,
) -> std::result::Result<Infallible, Box<dyn std::error::Error + Send + Sync>> {
    let mut codec = LengthDelimitedCodec::builder();
    codec.max_frame_length(u32::MAX as usize);
    let (reader, writer) = socket.into_split();
    let (mut reader, mut writer) = (codec.new_read(reader), codec.new_write(writer));
    // Writing never holds up reading: the server takes no calls from a client that is behind.
    writer.set_backpressure_boundary(usize::MAX);
    loop {
        tokio::select! {
            command = commands.recv() => {
                let (call, caller) = command.ok_or("the client was dropped")?;
                routes.add(caller);
                writer.feed(call).await?;
            }
            flushed = SinkExt::<Bytes>::flush(&mut writer), if !writer.write_buffer().is_empty() => flushed?,
            body = reader.next() => routes.receive(rmp_serde::from_slice(&body.ok_or("it has closed the socket")??)?),
        }
    }
}

impl Routes {
    fn add(&mut self, caller: Caller) {
        if let Caller::Requests(routes) = &caller {
            self.requests.extend(routes.iter().cloned());
        }
        self.callers.push_back(caller);
    }

    fn receive(&mut self, frame: Frame) {
        match frame {
            Frame::Token(ref token) => self.deliver(token.id, Ok(frame)),
            Frame::Result(ref outcome) => self.deliver(outcome.id, Ok(frame)),
            Frame::Failed { id, .. } => self.deliver(id, Ok(frame)),
            Frame::KvEvents { events } => {
                if let Some(subscriber) = &self.subscriber {
                    let _ = events.into_iter().try_for_each(|event| subscriber.send(event)); // it may have gone
                }
            }
            Frame::Error { kind, message } => self.reply(Err(Error::Refused { kind, message })),
            reply => self.reply(Ok(reply)),
        }
    }

    fn reply(&mut self, reply: Result<Frame>) {
        match (self.callers.pop_front(), reply) {
            (Some(Caller::Waiting(caller)), reply) => drop(caller.send(reply)),
            (Some(Caller::Subscriber(caller, subscriber)), reply) => {
                if reply.is_ok() {
                    self.subscriber = Some(subscriber);
                }
                drop(caller.send(reply));
            }
            (Some(Caller::Requests(routes)), Err(error)) => {
                routes.into_iter().for_each(|(id, _)| self.deliver(id, Err(error.clone())));
            }
            _ => {}
        }
    }

    fn deliver(&mut self, id: u64, event: Result<Frame>) {
        let ends = is_last(&event);
        if let Some(sender) = self.requests.get(&id) {
            let _ = sender.send((id, event)); // a reader that has gone has sent its cancel
        }
        if ends {
            self.requests.remove(&id);
        }
    }
}

/// Whether this ends its request, as a final event or an error does.
pub fn is_last(event: &Result<Frame>) -> bool {
    match event {
        Ok(Frame::Token(token)) => token.is_final,
        Ok(Frame::Result(outcome)) => outcome.is_final,
        _ => true,
    }
}

/// Returns the error for a channel to or from this task that has closed.
pub fn gone<T>(_: T) -> Error {
    Error::Disconnected("it has ended".into())
}
