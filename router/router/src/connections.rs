//! Accepts connections, and keeps idle or stalled ones from locking others out.
//!
//! `axum::serve` has no settings, so hyper is driven from here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio_io_timeout::TimeoutWriter;

use crate::limits::{Limits, MAX_HEAD_BYTES, MAX_HEADERS};

/// Serves for ever. At the cap, each new connection closes the one that has waited longest for its client.
pub async fn serve(mut listener: TcpListener, app: Router, limits: Limits) -> ! {
    let room = Arc::new(Semaphore::new(limits.max_connections as usize));
    let waiting = Arc::new(Waiting::default());
    loop {
        let (stream, _) = Listener::accept(&mut listener).await; // which pauses and tries again after an error
        if room.available_permits() == 0 {
            waiting.close_oldest();
        }
        let permit = room.clone().acquire_owned().await.expect("the semaphore is never closed");
        let (connection, app) = (Connection::new(waiting.clone()), app.clone());
        tokio::spawn(async move {
            tokio::select! {
                _ = answer(stream, app, limits, &connection) => {} // an error concerns only its client
                () = connection.closing.notified() => {}
            }
            drop((connection, permit));
        });
    }
}

/// Answers one connection's requests, each of which gets the connection as an extension.
async fn answer(stream: TcpStream, app: Router, limits: Limits, connection: &Arc<Connection>) -> hyper::Result<()> {
    let _ = stream.set_nodelay(true);
    // Otherwise the kernel takes megabytes, and no write succeeds until a slow reader has drained much of them.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(64 << 10);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(limits.client_timeout()));
    let app = TowerToHyperService::new(app);
    let service = service_fn(|mut request| {
        connection.start_waiting();
        request.extensions_mut().insert(connection.clone());
        app.call(request)
    });
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.client_timeout())
        .max_header_size(MAX_HEAD_BYTES)
        .max_headers(MAX_HEADERS)
        .max_buf_size(2 * MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(Box::pin(stream)), service)
        .await
}

/// Holds the connections that run no request, by tickets that rise with time.
#[derive(Default)]
struct Waiting {
    queue: Mutex<BTreeMap<u64, Arc<Notify>>>,
    last_ticket: AtomicU64,
}

impl Waiting {
    fn queue(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<Notify>>> {
        self.queue.lock().expect("nothing panics under this lock")
    }

    fn close_oldest(&self) {
        if let Some((_, closing)) = self.queue().pop_first() {
            closing.notify_one();
        }
    }
}

/// Holds one connection's place among those that may be closed to make room.
pub struct Connection {
    waiting: Arc<Waiting>,
    ticket: AtomicU64,
    closing: Arc<Notify>,
}

impl Connection {
    fn new(waiting: Arc<Waiting>) -> Arc<Self> {
        let connection = Arc::new(Self { waiting, ticket: AtomicU64::new(0), closing: Arc::default() });
        connection.start_waiting();
        connection
    }

    /// Makes this the last connection to be closed for room.
    pub fn start_waiting(&self) {
        let ticket = self.waiting.last_ticket.fetch_add(1, Relaxed) + 1;
        let mut queue = self.waiting.queue();
        queue.remove(&self.ticket.swap(ticket, Relaxed));
        queue.insert(ticket, self.closing.clone());
    }

    /// Keeps this connection from being closed for room, until it starts waiting again.
    pub fn stop_waiting(&self) {
        self.waiting.queue().remove(&self.ticket.load(Relaxed));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}
