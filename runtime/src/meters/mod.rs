//! Metrics, through the `metrics` facade. `docs/service.md` lists them.
//!
//! They are sampled from outside the tasks, so no record pays for them. Without the feature these
//! functions do nothing.

#[cfg(not(feature = "metrics"))]
pub(crate) use self::off::*;
#[cfg(feature = "metrics")]
pub(crate) use self::on::*;

#[cfg(not(feature = "metrics"))]
mod off {
    use std::time::Duration;

    use crate::instance::Instance;

    pub fn note_commit(_: &Instance, _: Duration) {}

    pub fn note_latency(_: &Instance, _: Duration) {}

    pub async fn sample(_: &Instance) -> std::convert::Infallible {
        std::future::pending().await
    }
}

#[cfg(feature = "metrics")]
mod on;
