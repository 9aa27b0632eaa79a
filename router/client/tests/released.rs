//! Names every field and variant that release 0.1.0 has. If this file stops compiling, so do its users' programs.

use tokenloom_client::frames::{CacheStats, Call, Frame, Submission};
use tokenloom_client::{Error, ErrorKind, FinishReason, Hello, Output, Request, Sampling, Stats, Step, Token};

#[test]
fn literals_of_the_defaults_name_every_field() {
    let sampling = Sampling {
        top_k: None,
        top_p: None,
        top_p_min: None,
        top_p_reset_ids: None,
        top_p_decay: None,
        seed: None,
        temperature: None,
        min_tokens: None,
        repetition_penalty: None,
        presence_penalty: None,
        frequency_penalty: None,
        no_repeat_ngram_size: None,
        num_return_sequences: None,
        min_p: None,
        prompt_ignore_length: None,
    };
    let output = Output { return_log_probs: false, top_log_probs: 0, return_prompt_log_probs: false };
    let request = Request {
        input_token_ids: vec![],
        max_tokens: 0,
        sampling: None,
        output: None,
        end_id: None,
        stop_words: None,
        bad_words: None,
        embedding_bias: None,
        logits_post_processor_name: None,
        priority: None,
        allotted_time_ms: None,
        cache_salt_id: None,
        encoder_input_token_ids: None,
    };
    let token = Token {
        id: 0,
        token: None,
        log_prob: None,
        sequence_index: 0,
        finish_reason: FinishReason::NotFinished,
        is_final: false,
        top_log_probs: vec![],
        prompt_log_probs: vec![],
    };
    assert_eq!((sampling, output, request, token), Default::default());
}

#[expect(dead_code, unused_variables, reason = "it only has to compile")]
fn patterns_are_exhaustive(call: Call, frame: Frame, submission: Submission, hello: Hello, stats: Stats, step: Step) {
    use {ErrorKind::*, FinishReason::*};

    let Submission { id, request } = submission;
    let Stats { iter, iter_latency_ms, num_active_requests, num_queued_requests, kv_cache_stats } = stats;
    let CacheStats { max_num_blocks, used_num_blocks, tokens_per_block } = kv_cache_stats;
    let Hello {
        version,
        release,
        model,
        device,
        dtype,
        vocab_size,
        max_seq_len,
        eos_token_ids,
        max_frame_bytes,
        max_open_sequences,
        decoder_start_token_id,
    } = hello;
    match call {
        Call::Hello { version: _ } | Call::Enqueue { requests: _ } | Call::Cancel { id: _ } => {}
        Call::Tokenizer | Call::Stats | Call::Health => {}
    }
    match frame {
        Frame::Hello(_) | Frame::Ok | Frame::Tokenizer { json: _ } | Frame::Stats { stats: _ } | Frame::Token(_) => {}
        Frame::Health { healthy: _ } | Frame::Error { kind: _, message: _ } | Frame::Failed { id: _, message: _ } => {}
    }
    match step.1 {
        Ok(Token { finish_reason: NotFinished | EndId | StopWords | Length | TimedOut | Cancelled, .. }) => {}
        Err(Error::Refused { kind: Protocol | Invalid | Unsupported | Overloaded | Unavailable, message: _ }) => {}
        Err(Error::Failed(_) | Error::Disconnected(_)) => {}
    }
}
