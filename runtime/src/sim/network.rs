//! The simulated network between one process and the cluster. Requests are delayed, lost, or carried out
//! after their sender has timed out.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millbeck_core::{Error, ErrorKind};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::lock;
use super::world::Shared;
use crate::cluster::Result;

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// How unreliable a process's network is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    /// The longest that a request or a reply usually takes.
    pub delay: Duration,
    /// The probability that a request is lost, and likewise that a reply is.
    pub loss: f64,
    /// The share of the requests that arrive after their sender has given up on them.
    pub late: f64,
}

pub(super) struct Link {
    pub world: Arc<Shared>,
    pub process: u64,
    pub weather: Mutex<Weather>,
    pub crashed: AtomicBool,
}

fn unanswered() -> Error {
    Error::new(ErrorKind::Unavailable, "a simulated request got no answer")
}

impl Link {
    pub fn delay(&self) -> Duration {
        self.world.up_to(lock(&self.weather).delay)
    }

    pub fn loses(&self) -> bool {
        self.world.chance(lock(&self.weather).loss)
    }

    /// Now and then, a delay after which a request's sender has given up on it.
    pub fn lateness(&self) -> Option<Duration> {
        let is_late = self.world.chance(lock(&self.weather).late);
        is_late.then(|| REQUEST_TIMEOUT + self.world.up_to(3 * REQUEST_TIMEOUT))
    }

    /// Runs `work` on the cluster's runtime. After an error, `work` may have run, or may still run later.
    pub async fn request<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let out = self.lateness().unwrap_or_else(|| self.delay());
        let (arrives, returns, back) = (!self.loses(), !self.loses(), self.delay());
        let (reply, answer) = oneshot::channel();
        self.world.broker.spawn(async move {
            sleep(out).await;
            if arrives && let Ok(outcome) = timeout(REQUEST_TIMEOUT, work).await {
                sleep(back).await;
                let _ = returns.then(|| reply.send(outcome));
            }
        });
        let answer = timeout(REQUEST_TIMEOUT, answer).await;
        answer.ok().and_then(|it| it.ok()).ok_or_else(unanswered)?
    }
}
