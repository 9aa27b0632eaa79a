//! The client against a real server, which `tests/ipc/test_rust_client.py` starts before it runs these.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use tokenloom_client::{
    BeamSearch, Client, Error, ErrorKind, Events, ExtendedRequest, FinishReason, Guide, KvChange, Looper, Reply,
    Request, Result, Sampling,
};
use tokio::time::{sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(90);
const ENDLESS: u32 = 30_000;

async fn connect() -> Client {
    let path = std::env::var("TOKENLOOM_TEST_SOCKET").expect("TOKENLOOM_TEST_SOCKET names the server's socket");
    timeout(DEADLINE, Client::connect(path)).await.unwrap().unwrap()
}

fn request(max_tokens: u32) -> Request {
    Request { input_token_ids: vec![5, 6, 7], max_tokens, ..Request::default() }
}

fn extended(max_tokens: u32) -> ExtendedRequest {
    request(max_tokens).into()
}

async fn all<T>(events: Events<T>) -> Result<Vec<T>> {
    timeout(DEADLINE, events.try_collect()).await.unwrap()
}

async fn token_ids(client: &Client, request: ExtendedRequest) -> Vec<u32> {
    all(client.enqueue(request, Reply::TOKENS)).await.unwrap().iter().filter_map(|step| step.token).collect()
}

fn refusal<T: std::fmt::Debug>(outcome: Result<T>) -> String {
    match outcome {
        Err(Error::Refused { kind: ErrorKind::Invalid, message }) => message,
        other => panic!("expected a refusal, and got {other:?}"),
    }
}

#[tokio::test]
#[ignore = "needs a server"]
async fn a_draft_is_accepted_and_leaves_the_output_as_it_was() {
    let client = connect().await;
    let plain = token_ids(&client, extended(4)).await;
    let drafted = extended(4).with_draft_tokens(plain[..3].to_vec()).with_input_excluded().with_perf_metrics();
    let outcome = all(client.enqueue(drafted, Reply::FINAL)).await.unwrap().remove(0);
    assert_eq!(outcome.output_token_ids, [plain]);
    let metrics = outcome.request_perf_metrics.unwrap();
    assert_eq!(metrics.speculative_decoding.total_accepted_draft_tokens, 3);
    assert!(metrics.timing_metrics.arrival_time < metrics.timing_metrics.last_token_time);
}

#[tokio::test]
#[ignore = "needs a server"]
async fn an_adapter_and_a_bias_change_the_tokens() {
    let client = connect().await;
    let adapted = extended(6).with_lora_task_id(client.info().adapters["pirate"]);
    assert_ne!(token_ids(&client, adapted).await, token_ids(&client, extended(6)).await);
    assert_eq!(token_ids(&client, extended(2).with_sparse_bias([(9, 1e4)])).await, [9, 9]);

    let both = ExtendedRequest::from(Request { embedding_bias: Some(vec![0.0]), ..request(1) }).with_sparse_bias([]);
    assert!(refusal(all(client.enqueue(both, Reply::TOKENS)).await).contains("sparse_bias"));
}

#[tokio::test]
#[ignore = "needs a server"]
async fn a_cancel_ends_one_sequence_or_all_and_their_last_events_are_read() {
    let client = connect().await;
    let sampling = Sampling { top_k: Some(5), num_return_sequences: Some(2), ..Sampling::default() };
    let mut tokens = client.enqueue(Request { sampling: Some(sampling), ..request(ENDLESS) }, Reply::TOKENS);
    tokens.cancel_sequence(1);
    let mut ends = tokens.by_ref().map(Result::unwrap).filter(|step| std::future::ready(step.token.is_none()));
    let end = timeout(DEADLINE, ends.next()).await.unwrap().unwrap();
    assert_eq!((end.sequence_index, end.finish_reason, end.is_final), (1, FinishReason::Cancelled, false));

    tokens.cancel();
    let end = all(tokens).await.unwrap().pop().unwrap();
    assert_eq!((end.sequence_index, end.finish_reason, end.is_final), (0, FinishReason::Cancelled, true));
}

#[tokio::test]
#[ignore = "needs a server"]
async fn a_call_is_refused_whole_and_the_connection_goes_on() {
    let client = connect().await;
    for tokens in client.enqueue_all([extended(2), extended(2).with_beams(BeamSearch::new(2))], Reply::TOKENS) {
        assert!(refusal(all(tokens).await).contains("beam_width=2"));
    }
    assert_eq!(token_ids(&client, extended(2)).await.len(), 2);
}

#[tokio::test]
#[ignore = "needs a server"]
async fn a_request_at_fault_is_refused_by_enqueue_and_fails_in_generate() {
    let (client, bad) = (connect().await, Request { input_token_ids: vec![u32::MAX], ..request(1) });
    let message = refusal(all(client.enqueue(bad.clone(), Reply::FINAL)).await);
    assert_eq!(all(client.generate(bad)).await, Err(Error::Failed(message)));
}

#[tokio::test]
#[ignore = "needs a server"]
async fn kv_events_start_with_the_blocks_that_are_cached_already() {
    let (client, prompt) = (connect().await, Vec::from_iter(100..120));
    let salted = Request { input_token_ids: prompt.clone(), cache_salt_id: Some(5), ..request(1) };
    token_ids(&client, ExtendedRequest::from(salted).with_lora_task_id(1)).await;

    let mut events = client.kv_events().await.unwrap();
    let block_size = events.tokens_per_block() as usize;
    assert!(matches!(timeout(DEADLINE, events.next()).await.unwrap().unwrap().data, KvChange::Created { .. }));
    let first_block = loop {
        let change = timeout(DEADLINE, events.next()).await.unwrap().unwrap().data;
        if let KvChange::Stored { parent_hash: None, mut blocks, salt_hash: Some(_) } = change
            && blocks[0].lora_id == Some(1)
        {
            break blocks.remove(0);
        }
    };
    assert_eq!(Vec::from_iter(first_block.tokens.iter().map(|token| token.token_id)), prompt[..block_size]);
}

#[tokio::test]
#[ignore = "needs a server"]
async fn the_looper_takes_a_guide() {
    let client = connect().await;
    let guided = extended(9).with_guide(Guide::Regex("[0-9]{2}".into()));
    let mut looper = Looper::new(client.clone());
    let (id, mut tokens) = (looper.submit_extended(guided.clone()), Vec::new());
    let polling = async {
        while !tokens.last().is_some_and(|step: &tokenloom_client::Token| step.is_final) {
            tokens.extend(looper.pull_tokens().into_iter().map(|(_, step)| step.unwrap()));
            sleep(Duration::from_millis(1)).await;
        }
    };
    timeout(DEADLINE, polling).await.unwrap();
    assert_eq!(tokens.last().map(|step| (step.id, step.finish_reason)), Some((id, FinishReason::EndId)));
    assert_eq!(tokens.iter().filter_map(|step| step.token).collect::<Vec<_>>(), token_ids(&client, guided).await);
}
