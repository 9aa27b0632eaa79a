//! Runs a client's call on the executor, as a stream of events or to its end.

use std::sync::Arc;
use std::time::Instant;

use async_stream::try_stream;
use futures_util::future::try_join_all;
use futures_util::{Stream, TryStreamExt};
use serde::Serialize;

use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::headers::{self, Headers, Times};
use crate::sequence::{Details, Event, Sequence, Writer};
use crate::validation::Body;

/// Holds a client's call, and what it needs to run.
#[derive(Clone)]
pub struct Call {
    pub backend: Arc<Backend>,
    pub body: Arc<Body>,
    pub max_reply_bytes: u32,
}

#[derive(Serialize)]
pub struct Reply {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

impl Call {
    /// Checks and enqueues the call, and returns the events of each of its `best_of` sequences.
    ///
    /// Ending or dropping such a stream cancels its request.
    pub async fn start(&self, is_streamed: bool) -> Result<Vec<impl Stream<Item = Result<Event>> + use<>>> {
        let Self { backend, body, max_reply_bytes } = self.clone();
        let validate = move || body.to_requests(&backend, is_streamed, max_reply_bytes);
        let requests = self.backend.offload(self.body.inputs.len(), validate).await?;
        let new_writer = |request| Writer::new(self.backend.clone(), self.body.clone(), request);
        let writers: Vec<_> = requests.iter().map(new_writer).collect();
        let streams = self.backend.client.enqueue_all(requests, tokenloom_client::Reply::TOKENS);
        Ok(streams.into_iter().zip(writers).map(|(steps, writer)| events(steps, writer)).collect())
    }

    /// Runs the call to its end. Of `best_of` sequences, the reply is the one with the highest mean log prob.
    pub async fn complete(&self) -> Result<(Reply, Headers)> {
        let received = Instant::now();
        let streams = self.start(false).await?;
        let queued = Instant::now();
        let (mut others, starts): (Vec<_>, Vec<_>) =
            try_join_all(streams.into_iter().map(collect)).await?.into_iter().unzip();
        others.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
        let Sequence { generated_text, mut details } = others.remove(0);
        details.best_of_sequences = others;

        let times = Times { received, queued, first_token: starts.into_iter().flatten().min().unwrap_or(queued) };
        let (num_prompt, num_generated) = (details.ending.input_length, details.ending.generated_tokens);
        let headers = headers::of_reply(&self.backend, &self.body.inputs, &times, num_prompt, num_generated);
        let given = &self.body.parameters;
        let wants_details = given.details == Some(true) || given.decoder_input_details == Some(true);
        Ok((Reply { generated_text, details: wants_details.then_some(details) }, headers))
    }
}

/// Yields an event for each token, up to the one that ends the sequence.
fn events(mut steps: tokenloom_client::Tokens, mut writer: Writer) -> impl Stream<Item = Result<Event>> {
    try_stream! {
        loop {
            let step = steps.try_next().await?.unwrap_or_default();
            let id = step.token.ok_or_else(|| Error::incomplete("the executor has cancelled the request"))?;
            let event = writer.event(id, step);
            let is_last = event.details.is_some();
            yield event;
            if is_last {
                break;
            }
        }
    }
}

/// Returns a whole sequence, and when its first token came.
async fn collect(events: impl Stream<Item = Result<Event>>) -> Result<(Sequence, Option<Instant>)> {
    let (mut events, mut sequence, mut first_token) = (std::pin::pin!(events), Sequence::default(), None);
    while let Some(event) = events.try_next().await? {
        first_token.get_or_insert_with(Instant::now);
        sequence.add(event);
    }
    Ok((sequence, first_token))
}
