use std::time::Duration;

use tokio::time::Instant;

use crate::config::Config;

/// Pauses that double while a fault repeats, and start again once it has stayed away.
#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    pause: Duration,
    pub until: Instant,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(50);
    const LONGEST: Duration = Duration::from_secs(5);

    /// A fault counts as a repeat if there has been no time for a commit since the last pause.
    pub fn after(previous: Option<Self>, config: &Config) -> Self {
        let memory = Self::LONGEST + config.commit_interval;
        let repeating = previous.filter(|previous| previous.until.elapsed() < memory);
        let pause =
            repeating.map_or(Self::FIRST, |previous| (previous.pause * 2).min(Self::LONGEST));
        Self { pause, until: Instant::now() + pause }
    }
}
