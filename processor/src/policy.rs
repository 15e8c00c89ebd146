use std::fmt;
use std::sync::Arc;

use millbeck_core::{Error, catch_panic};

/// What to do about one error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reaction {
    /// Stop the application. Nothing at or past the record is committed.
    Stop,
    /// Log and count the error, and go on. As in Java, the record ends at the node that failed:
    /// what was stored and forwarded before the error stays, and that node's siblings still run.
    Skip,
    /// Drop the work since the last commit, and after a pause run the task from there with new
    /// processors. For errors that pass, such as an outside service being down.
    RestartTask,
}

/// Decides about each record that does not decode or encode, has no usable timestamp, or makes a
/// processor fail or panic. Faults of the broker or the disk are never put to it.
#[derive(Clone)]
pub struct ErrorPolicy(Arc<dyn Fn(&Error) -> Reaction + Send + Sync>);

impl ErrorPolicy {
    /// Always [`Reaction::Stop`]. The default.
    pub fn stop() -> Self {
        Self::new(|_| Reaction::Stop)
    }

    /// Always [`Reaction::Skip`].
    pub fn skip() -> Self {
        Self::new(|_| Reaction::Skip)
    }

    /// Asks `handler`, which can look at the error's kind, place and cause. Its panic means `Stop`.
    pub fn new(handler: impl Fn(&Error) -> Reaction + Send + Sync + 'static) -> Self {
        Self(Arc::new(handler))
    }

    pub(crate) fn decide(&self, error: &Error) -> Reaction {
        catch_panic(|| Ok(self.0(error))).unwrap_or(Reaction::Stop)
    }
}

impl Default for ErrorPolicy {
    fn default() -> Self {
        Self::stop()
    }
}

impl fmt::Debug for ErrorPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorPolicy").finish_non_exhaustive()
    }
}
