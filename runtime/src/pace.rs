//! Keeps the application a good guest: after half a millisecond of its work, the runtime gets to
//! its timers, its sockets and the service's own tasks.
//!
//! tokio looks at timers only when every task that was ready has yielded. So on a runtime with one
//! thread the actors take turns, or each of them would add its slice to a timer's delay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard};

pub(crate) const SLICE: Duration = Duration::from_micros(500);

/// The work that has been done since the last yield.
#[derive(Default)]
pub(crate) struct Pace(Arc<Mutex<Duration>>);

pub(crate) struct Turn {
    worked: OwnedMutexGuard<Duration>,
    pub began: Instant,
}

impl Pace {
    /// For one more actor.
    pub fn share(&self) -> Self {
        if Handle::current().metrics().num_workers() == 1 {
            Self(self.0.clone())
        } else {
            Self::default()
        }
    }

    pub async fn turn(&self) -> Turn {
        Turn { worked: self.0.clone().lock_owned().await, began: Instant::now() }
    }
}

impl Turn {
    pub async fn end(mut self) {
        *self.worked += self.began.elapsed();
        if *self.worked >= SLICE {
            *self.worked = Duration::ZERO;
            tokio::task::yield_now().await;
        }
    }
}
