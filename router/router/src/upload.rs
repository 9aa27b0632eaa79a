//! Receives requests' bodies, within a deadline and a budget of memory that all of them share.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::TryStreamExt;
use tokio::sync::Semaphore;

use crate::error::{Error, Result};
use crate::limits::{Limits, MAX_BODY_BYTES};

/// So much of each body is outside the budget, so that stalled uploads cannot shut out ordinary requests.
const FREE_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Uploads {
    budget: Arc<Semaphore>,
    timeout: Duration,
}

impl Uploads {
    pub fn new(limits: &Limits) -> Self {
        Self { budget: Arc::new(Semaphore::new(limits.max_upload_bytes as usize)), timeout: limits.client_timeout() }
    }

    pub async fn receive(&self, body: Body) -> Result<Vec<u8>> {
        tokio::time::timeout(self.timeout, self.collect(body)).await.map_err(|_| Error::too_slow(self.timeout))?
    }

    async fn collect(&self, body: Body) -> Result<Vec<u8>> {
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        let mut share = self.budget.try_acquire_many(0).map_err(|_| Error::overloaded())?;
        while let Some(chunk) = chunks.try_next().await.map_err(Error::unreadable)? {
            let length = bytes.len() + chunk.len();
            if length > MAX_BODY_BYTES {
                return Err(Error::too_large(MAX_BODY_BYTES));
            }
            let needed = length.saturating_sub(FREE_BYTES) - share.num_permits();
            share.merge(self.budget.try_acquire_many(needed as u32).map_err(|_| Error::overloaded())?);
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}
