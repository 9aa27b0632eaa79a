use std::collections::HashMap;

use tokio::sync::mpsc;

use crate::connection::{Arrival, is_last};
use crate::{Client, ExtendedRequest, Reply, Request, Step, Token};

/// Offers the four calls that the polling loop of TGI's TensorRT-LLM back end makes.
///
/// None blocks or awaits, so a plain thread can poll them while the runtime that connected the client goes on
/// elsewhere. Dropping it cancels its requests.
pub struct Looper {
    client: Client,
    sender: mpsc::UnboundedSender<Arrival>,
    arrivals: mpsc::UnboundedReceiver<Arrival>,
    open: HashMap<u64, Reply<Token>>,
    ready: Vec<Step>,
}

impl Looper {
    pub fn new(client: Client) -> Self {
        let (sender, arrivals) = mpsc::unbounded_channel();
        Self { client, sender, arrivals, open: HashMap::new(), ready: Vec::new() }
    }

    /// Starts a request, and returns its id. If the server refuses it, the error is its only step.
    pub fn submit(&mut self, request: Request) -> u64 {
        self.start(request.into(), Reply::PLAIN_TOKENS)
    }

    /// Does what `submit` does for a request with further options. Its errors are those of [`Client::enqueue`].
    pub fn submit_extended(&mut self, request: ExtendedRequest) -> u64 {
        self.start(request, Reply::TOKENS)
    }

    fn start(&mut self, request: ExtendedRequest, reply: Reply<Token>) -> u64 {
        let id = self.client.next_id();
        self.client.submit(vec![(request, (id, self.sender.clone()))], &reply);
        self.open.insert(id, reply);
        id
    }

    /// Collects the steps that have arrived, and returns how many `pull_tokens` would give.
    pub fn num_tokens_ready(&mut self) -> usize {
        while let Ok((id, event)) = self.arrivals.try_recv() {
            let Some(&Reply { read, .. }) = self.open.get(&id) else { continue };
            if is_last(&event) {
                self.open.remove(&id);
            }
            self.ready.push((id, event.and_then(read)));
        }
        self.ready.len()
    }

    /// Takes the steps that have arrived for all requests. Each has one token or an error.
    pub fn pull_tokens(&mut self) -> Vec<Step> {
        self.num_tokens_ready();
        std::mem::take(&mut self.ready)
    }

    /// Cancels a request, and drops its steps, even those that have already arrived.
    pub fn cancel(&mut self, id: u64) {
        self.ready.retain(|step| step.0 != id);
        if self.open.remove(&id).is_some() {
            self.client.cancel(id, None);
        }
    }
}

impl Drop for Looper {
    fn drop(&mut self) {
        self.open.keys().for_each(|&id| self.client.cancel(id, None));
    }
}
