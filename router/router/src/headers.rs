//! The headers in which TGI reports a call's size and times. None holds a client's text.

use std::time::Instant;

use crate::backend::Backend;

pub type Headers = Vec<(&'static str, String)>;

/// Holds the moments that divide a call's time.
pub struct Times {
    pub received: Instant,
    pub queued: Instant,
    /// The executor does not say when it starts a request, so the first token stands for that.
    pub first_token: Instant,
}

/// Returns the headers of a whole reply, which has just been generated.
pub fn of_reply(backend: &Backend, inputs: &str, times: &Times, num_prompt: usize, num_generated: u32) -> Headers {
    let now = Instant::now();
    let (total, inference) = (now - times.received, now - times.first_token);
    let milliseconds = [
        ("x-total-time", total),
        ("x-validation-time", times.queued - times.received),
        ("x-queue-time", times.first_token - times.queued),
        ("x-inference-time", inference),
        ("x-time-per-token", inference / num_generated),
    ];
    let mut headers = vec![
        compute_type(backend),
        compute_characters(inputs),
        ("x-compute-time", format!("{:.6}", total.as_secs_f64())),
        ("x-prompt-tokens", num_prompt.to_string()),
        ("x-generated-tokens", num_generated.to_string()),
    ];
    headers.extend(milliseconds.map(|(name, time)| (name, time.as_millis().to_string())));
    headers
}

/// Returns the headers of a stream, as far as there is a model and a readable body.
pub fn of_stream(backend: Option<&Backend>, inputs: Option<&str>) -> Headers {
    let unbuffered = ("x-accel-buffering", "no".into()); // or nginx would hold the events back
    [Some(unbuffered), backend.map(compute_type), inputs.map(compute_characters)].into_iter().flatten().collect()
}

fn compute_type(backend: &Backend) -> (&'static str, String) {
    let device = &backend.client.hello().device;
    ("x-compute-type", device.split_once(':').map_or(device.as_str(), |(kind, _)| kind).into())
}

fn compute_characters(inputs: &str) -> (&'static str, String) {
    ("x-compute-characters", inputs.chars().count().to_string())
}
