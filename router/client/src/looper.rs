use std::collections::HashSet;

use tokio::sync::mpsc;

use crate::connection::is_last;
use crate::{Client, Request, Step};

/// The four calls of TGI's looper. None blocks or awaits, so a plain thread can poll them while the runtime that
/// connected the client goes on elsewhere. Dropping it cancels its requests.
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

    /// Returns the request's id. A refusal comes as its only step.
    pub fn submit(&mut self, request: Request) -> u64 {
        let id = self.client.submit(request, self.sender.clone());
        self.open.insert(id);
        id
    }

    pub fn num_tokens_ready(&mut self) -> usize {
        while let Ok(step) = self.arrivals.try_recv() {
            let is_wanted = if is_last(&step) { self.open.remove(&step.0) } else { self.open.contains(&step.0) };
            if is_wanted {
                self.ready.push(step);
            }
        }
        self.ready.len()
    }

    /// The steps of all requests that have come so far, each with one token or an error.
    pub fn pull_tokens(&mut self) -> Vec<Step> {
        self.num_tokens_ready();
        std::mem::take(&mut self.ready)
    }

    /// No further step of this request is seen.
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
