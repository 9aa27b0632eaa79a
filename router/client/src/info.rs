//! All of the server's greeting.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Hello;

/// Describes the server and its model. An older server leaves out some fields, which then have their defaults.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ServerInfo {
    #[serde(flatten)]
    pub hello: Hello,
    #[serde(default = "one")]
    pub max_beam_width: u32,
    pub kernels: Option<String>,
    /// The commit of a hub model.
    pub commit: Option<String>,
    /// What this server takes that the first release did not.
    #[serde(default)]
    pub extensions: Vec<String>,
    #[serde(default = "native")]
    pub model_impl: String,
    #[serde(default)]
    pub batch_invariant: bool,
    #[serde(default)]
    pub is_encoder_only: bool,
    #[serde(default = "yes")]
    pub can_generate: bool,
    pub pooling: Option<PoolingInfo>,
    /// Why a model that has a sentence-transformers config gives no embeddings.
    pub pooling_obstacle: Option<String>,
    /// The task ids of the server's adapters, by their names.
    #[serde(default)]
    pub adapters: BTreeMap<String, u64>,
}

/// Describes the vector that a model makes of a text, and how its checkpoint wants texts to be prepared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolingInfo {
    /// `"embed"` or `"score"`.
    pub task: String,
    pub modes: Vec<String>,
    pub size: u32,
    pub normalizes: bool,
    pub num_token_types: u32,
    pub max_text_len: Option<u32>,
    pub lowers_case: bool,
    pub prompts: BTreeMap<String, String>,
    pub default_prompt_name: Option<String>,
    pub pools_prompt: bool,
    pub uses_chat_template: bool,
}

fn one() -> u32 {
    1
}

fn native() -> String {
    "native".into()
}

fn yes() -> bool {
    true
}
