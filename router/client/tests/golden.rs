//! The golden frames, which the Python tests check too, and the client against a server that plays them.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::StreamExt;
use serde::Deserialize;
use tokenloom_client::frames::{CallFrame, Frame};
use tokenloom_client::{Client, Error, ErrorKind, FinishReason, KvChange, Looper, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Golden {
    frame: serde_json::Value,
    hex: String,
}

fn golden(side: &str) -> HashMap<String, Golden> {
    let mut sides: HashMap<String, _> = serde_json::from_str(include_str!("../../../docs/ipc-frames.json")).unwrap();
    sides.remove(side).unwrap()
}

fn body(golden: &Golden) -> Vec<u8> {
    let bytes = hex::decode(&golden.hex).unwrap();
    assert_eq!(bytes[..4], (bytes.len() as u32 - 4).to_be_bytes());
    bytes[4..].to_vec()
}

/// Only a client that asks for whole results or for KV events meets these, so the released enums lack them.
const BEYOND_TOKENS: [&str; 4] = ["result", "subscribe", "subscribed", "kv_events"];

fn golden_of_tokens(side: &str) -> impl Iterator<Item = (String, Golden)> {
    golden(side).into_iter().filter(|(name, _)| !BEYOND_TOKENS.contains(&name.as_str()))
}

#[test]
fn calls_encode_to_the_golden_bytes() {
    for (name, golden) in golden_of_tokens("client") {
        let call: CallFrame = serde_json::from_value(golden.frame.clone()).unwrap();
        assert_eq!(rmp_serde::to_vec_named(&call).unwrap(), body(&golden), "{name}");
    }
}

#[test]
fn the_golden_bytes_decode_to_their_frames() {
    for (name, golden) in golden_of_tokens("server") {
        let expected: Frame = serde_json::from_value(golden.frame.clone()).unwrap();
        assert_eq!(rmp_serde::from_slice::<Frame>(&body(&golden)).unwrap(), expected, "{name}");
    }
}

struct Server(UnixStream);

impl Server {
    async fn connected() -> (Self, Client) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut server = Self(ours);
        let (client, _) = tokio::join!(Client::over(theirs), server.answer(&["hello"]));
        (server, client.unwrap())
    }

    async fn answer(&mut self, names: &[&str]) -> CallFrame {
        rmp_serde::from_slice(&self.answer_bytes(names).await).unwrap()
    }

    /// Reads a call, and sends these frames a byte at a time.
    async fn answer_bytes(&mut self, names: &[&str]) -> Vec<u8> {
        let mut call = vec![0; timeout(DEADLINE, self.0.read_u32()).await.unwrap().unwrap() as usize];
        self.0.read_exact(&mut call).await.unwrap();
        for byte in names.iter().flat_map(|name| hex::decode(&golden("server")[*name].hex).unwrap()) {
            self.0.write_u8(byte).await.unwrap();
            tokio::task::yield_now().await;
        }
        call
    }
}

fn request() -> Request {
    Request { input_token_ids: vec![5], max_tokens: 2, ..Request::default() }
}

#[tokio::test]
async fn a_stream_has_every_token_and_the_last() {
    let (mut server, client) = Server::connected().await;
    let tokens = client.generate(request());
    server.answer(&["first token", "ok", "end token"]).await;
    let tokens: Vec<_> = timeout(DEADLINE, tokens.map(Result::unwrap).collect()).await.unwrap();
    let seen: Vec<_> = tokens.iter().map(|each| (each.token, each.log_prob, each.finish_reason)).collect();
    assert_eq!(seen, [(Some(260), Some(-0.5), FinishReason::NotFinished), (Some(2), Some(-1.25), FinishReason::EndId)]);
    let (is_healthy, next_call) = tokio::join!(client.is_healthy(), server.answer(&["health"]));
    assert_eq!((is_healthy, next_call), (true, CallFrame::Health), "a finished request needs no cancel");
}

#[tokio::test]
async fn dropping_a_stream_cancels_it() {
    let (mut server, client) = Server::connected().await;
    drop(client.generate(request()));
    server.answer(&["ok", "first token"]).await;
    assert_eq!(server.answer(&["cancelled", "ok"]).await, CallFrame::Cancel { id: 1 });
    let (stats, _) = tokio::join!(client.stats(), server.answer(&["stats"]));
    assert_eq!(stats.unwrap().unwrap().kv_cache_stats.used_num_blocks, 3);
}

#[tokio::test]
async fn a_refusal_a_failure_and_a_lost_connection_each_end_a_stream() {
    let (mut server, client) = Server::connected().await;
    let oversized = Request { embedding_bias: Some(vec![0.0; 2 << 20]), ..request() };
    let mut streams = Vec::from([request(), request(), request(), oversized].map(|each| client.generate(each)));
    for names in [&["ok", "failed"][..], &["error"], &["ok"]] {
        server.answer(names).await;
    }
    drop(server);
    timeout(DEADLINE, client.closed()).await.unwrap();
    streams.push(client.generate(request()));

    let mut errors = Vec::new();
    for stream in streams {
        errors.extend(timeout(DEADLINE, stream.map(Result::unwrap_err).collect::<Vec<_>>()).await.unwrap());
    }
    use {Error::*, ErrorKind::Invalid};
    let is_expected = matches!(
        errors[..],
        [Failed(_), Refused { kind: Invalid, .. }, Disconnected(_), Refused { kind: Invalid, .. }, Disconnected(_)]
    );
    assert!(is_expected, "{errors:?}");
}

#[tokio::test]
async fn kv_events_outlive_a_second_subscription_and_end_with_the_connection() {
    let (mut server, client) = Server::connected().await;
    let (events, call) = tokio::join!(client.kv_events(), server.answer_bytes(&["subscribed"]));
    assert_eq!(call, body(&golden("client")["subscribe"]));
    let (second, _) = tokio::join!(client.kv_events(), server.answer_bytes(&["error", "kv_events"]));
    assert!(matches!(second, Err(Error::Refused { .. })));
    drop(server);

    let events = events.unwrap();
    assert_eq!(events.tokens_per_block(), 2);
    let changes: Vec<_> = timeout(DEADLINE, events.map(|event| event.data).collect()).await.unwrap();
    use KvChange::*;
    let [Created { .. }, Stored { blocks, salt_hash: Some(_), .. }, Updated { .. }, Removed { block_hashes }] =
        &changes[..]
    else {
        panic!("{changes:?}")
    };
    assert_eq!((blocks[0].block_hash, blocks[0].tokens[1].token_id), (block_hashes[0], 3426));
}

#[tokio::test]
async fn the_looper_drops_what_comes_after_a_cancel() {
    let (mut server, client) = Server::connected().await;
    let mut looper = Looper::new(client.clone());
    let id = looper.submit(request());
    server.answer(&["ok", "first token"]).await;
    tokio::join!(client.is_healthy(), server.answer(&["health"]));
    assert_eq!(looper.num_tokens_ready(), 1);
    assert_eq!(looper.pull_tokens()[0].1.as_ref().unwrap().top_log_probs, [(260, -0.5), (7, -2.0)]);

    looper.cancel(id);
    assert_eq!(server.answer(&["first token", "cancelled", "ok"]).await, CallFrame::Cancel { id });
    tokio::join!(client.is_healthy(), server.answer(&["health"]));
    assert_eq!((looper.num_tokens_ready(), looper.pull_tokens()), (0, vec![]));
}
