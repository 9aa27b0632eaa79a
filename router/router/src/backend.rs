//! Keeps a connection to the executor, and connects again when it is lost.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokenizers::Tokenizer;
use tokenloom_client::Client;
use tokio::sync::{Semaphore, watch};

use crate::prompt::PromptEncoder;

const RETRY: Duration = Duration::from_millis(200);
const MAX_LONG_PROMPTS: usize = 2;

pub struct Backend {
    pub client: Client,
    pub encoder: PromptEncoder,
    /// Long prompts take turns to be tokenized, which bounds their memory and leaves cores for the rest.
    pub long_prompt_turns: Arc<Semaphore>,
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
    let encoder = tokio::task::spawn_blocking(|| PromptEncoder::new(tokenizer)).await?;
    Ok(Backend { client, encoder, long_prompt_turns: Arc::new(Semaphore::new(MAX_LONG_PROMPTS)) })
}
