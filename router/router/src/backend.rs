//! Keeps a connection to the executor, and connects again when it is lost.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokenizers::Tokenizer;
use tokenloom_client::Client;
use tokio::sync::{Semaphore, watch};

use crate::error::{Error, Result};
use crate::limits::{LONG_PROMPT_BYTES, MAX_LONG_PROMPTS};
use crate::prompt::PromptEncoder;
use crate::vocabulary::Vocabulary;

const RETRY: Duration = Duration::from_millis(200);

pub struct Backend {
    pub client: Client,
    pub encoder: PromptEncoder,
    pub vocabulary: Vocabulary,
    /// Long prompts take turns to be tokenized, which bounds their memory and leaves cores for the rest.
    long_prompt_turns: Arc<Semaphore>,
}

impl Backend {
    /// Runs the work of tokenizing a text on another thread, which keeps its turn even if the client hangs up.
    pub async fn offload<T: Send + 'static>(
        &self,
        text_len: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let is_long = text_len > LONG_PROMPT_BYTES;
        let turn = if is_long { self.long_prompt_turns.clone().acquire_owned().await.ok() } else { None };
        let work_in_turn = move || {
            let _turn = turn;
            work()
        };
        tokio::task::spawn_blocking(work_in_turn).await.map_err(Error::generation)?
    }
}

/// Holds the back end, or `None` while the executor is away.
pub type Current = watch::Receiver<Option<Arc<Backend>>>;

/// Starts a task that connects, and does so again whenever the connection ends.
///
/// The tokenizer is fetched anew each time, because the executor may come back with another model.
pub fn keep_connected(socket: PathBuf) -> Current {
    let (publisher, current) = watch::channel(None);
    tokio::spawn(async move {
        let mut last_complaint = String::new();
        loop {
            match connect(&socket).await.map(Arc::new) {
                Ok(backend) => {
                    eprintln!("Serving {}", backend.client.hello().model);
                    publisher.send_replace(Some(backend.clone()));
                    backend.client.closed().await;
                    publisher.send_replace(None);
                    last_complaint.clear();
                }
                Err(error) if error.to_string() != last_complaint => {
                    last_complaint = error.to_string();
                    eprintln!("Waiting for {}: {error}", socket.display());
                }
                Err(_) => {}
            }
            tokio::time::sleep(RETRY).await;
        }
    });
    current
}

async fn connect(socket: &Path) -> tokenizers::Result<Backend> {
    let client = Client::connect(socket).await?;
    let json = client.tokenizer().await?;
    let mut tokenizer = tokio::task::spawn_blocking(|| Tokenizer::from_bytes(json)).await??;
    tokenizer.with_padding(None).with_truncation(None)?;
    let tokenizer = Arc::new(tokenizer);
    let vocabulary = Vocabulary::new(tokenizer.clone())?;
    let encoder = tokio::task::spawn_blocking(|| PromptEncoder::new(tokenizer)).await?;
    Ok(Backend { client, encoder, vocabulary, long_prompt_turns: Arc::new(Semaphore::new(MAX_LONG_PROMPTS)) })
}
