//! OAUTHBEARER tokens, fetched by the user's callback and shared among an instance's clients.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::future::BoxFuture;
use millbeck_core::Timestamp;
use tokio::runtime::Handle;

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// A token for `sasl.mechanism=OAUTHBEARER`. `Debug` does not show it.
#[derive(Clone)]
pub struct OAuthToken {
    pub(crate) value: String,
    pub(crate) principal: String,
    pub(crate) expires: Timestamp,
}

impl OAuthToken {
    /// The token, whom it is for, and when it stops being valid.
    pub fn new(value: impl Into<String>, principal: impl Into<String>, expires: Timestamp) -> Self {
        Self { value: value.into(), principal: principal.into(), expires }
    }
}

impl std::fmt::Debug for OAuthToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OAuthToken").field("principal", &self.principal).finish_non_exhaustive()
    }
}

pub(super) type Fetch = dyn Fn() -> BoxFuture<'static, Result<OAuthToken>> + Send + Sync;

pub(crate) struct Tokens {
    fetch: Arc<Fetch>,
    runtime: Handle,
    /// The latest, and when half its life is over.
    cached: Mutex<Option<(OAuthToken, Timestamp)>>,
}

impl Tokens {
    pub(super) fn new(fetch: Arc<Fetch>) -> Self {
        Self { fetch, runtime: Handle::current(), cached: Mutex::default() }
    }

    /// Blocks, while the callback runs on the application's runtime.
    pub fn current(&self) -> Result<OAuthToken> {
        let mut cached = self.cached.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((token, _)) = cached.as_ref().filter(|(_, stale)| Timestamp::now() < *stale) {
            return Ok(token.clone());
        }
        let fetch = self.fetch.clone();
        let fetching =
            self.runtime.spawn(async move { tokio::time::timeout(FETCH_TIMEOUT, fetch()).await });
        let token =
            futures::executor::block_on(fetching)?.context("the token callback did not end")??;
        let now = Timestamp::now();
        Ok(cached.insert((token.clone(), now + token.expires.since(now) / 2)).0.clone())
    }
}
