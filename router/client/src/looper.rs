use std::collections::HashSet;

use tokio::sync::mpsc;

use crate::connection::is_last;
use crate::{Client, Request, Step};

/// Offers the four calls that the polling loop of TGI's TensorRT-LLM back end makes.
///
/// None blocks or awaits, so a plain thread can poll them while the runtime that connected the client goes on
/// elsewhere. Dropping it cancels its requests.
pub struct Looper {
    client: Client,
    sender: mpsc::UnboundedSender<Step>,
    arrivals: mpsc::UnboundedReceiver<Step>,
    open: HashSet<u64>,
    ready: Vec<Step>,
}

impl Looper {
    pub fn new(client: Client) -> Self {
        let (sender, arrivals) = mpsc::unbounded_channel();
        Self { client, sender, arrivals, open: HashSet::new(), ready: Vec::new() }
    }

    /// Starts a request, and returns its id. If the server refuses it, the error is its only step.
    pub fn submit(&mut self, request: Request) -> u64 {
        let id = self.client.submit(request, self.sender.clone());
        self.open.insert(id);
        id
    }

    /// Collects the steps that have arrived, and returns how many `pull_tokens` would give.
    pub fn num_tokens_ready(&mut self) -> usize {
        while let Ok(step) = self.arrivals.try_recv() {
            let is_wanted = if is_last(&step) { self.open.remove(&step.0) } else { self.open.contains(&step.0) };
            if is_wanted {
                self.ready.push(step);
            }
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
        if self.open.remove(&id) {
            self.client.cancel(id);
        }
    }
}

impl Drop for Looper {
    fn drop(&mut self) {
        self.open.iter().for_each(|&id| self.client.cancel(id));
    }
}
