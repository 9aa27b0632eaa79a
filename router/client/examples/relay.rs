//! Makes the calls that it reads, one a line, and prints what comes of each as a line of JSON.
//!
//! ```sh
//! echo '{"tokens": [{"input_token_ids": [1, 2, 3], "max_tokens": 4}]}' | cargo run --example relay -- tokenloom.sock
//! ```

use futures_util::StreamExt;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokenloom_client::{Client, Error, Events, ExtendedRequest, Reply};

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Call {
    Info,
    Stats,
    Tokens(Vec<ExtendedRequest>),
    Results(Vec<ExtendedRequest>),
    Final(Vec<ExtendedRequest>),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::connect(std::env::args().nth(1).ok_or("usage: relay SOCKET")?).await?;
    for line in std::io::stdin().lines() {
        let answer = match serde_json::from_str(&line?)? {
            Call::Info => serde_json::to_string(client.info()),
            Call::Stats => serde_json::to_string(&client.iteration_stats().await?),
            Call::Tokens(requests) => events(client.enqueue_all(requests, Reply::TOKENS)).await,
            Call::Results(requests) => events(client.enqueue_all(requests, Reply::RESULTS)).await,
            Call::Final(requests) => events(client.enqueue_all(requests, Reply::FINAL)).await,
        };
        println!("{}", answer?);
    }
    Ok(())
}

/// Returns a list of events for each request.
async fn events<T: Serialize>(streams: Vec<Events<T>>) -> serde_json::Result<String> {
    let lists = streams.into_iter().map(|stream| stream.map(|event| event.map_err(describe)).collect::<Vec<_>>());
    serde_json::to_string(&join_all(lists).await)
}

fn describe(error: Error) -> Value {
    json!({"message": error.to_string(), "is_refusal": matches!(error, Error::Refused { .. })})
}
