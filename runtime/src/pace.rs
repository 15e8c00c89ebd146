//! Keeps the application a good guest: after half a millisecond of its work, the runtime gets to
//! its timers, its sockets and the service's own tasks.
//!
//! tokio looks at timers only when every task that was ready has yielded. So on a runtime with one
//! thread the actors take turns, or each of them would add its slice to a timer's delay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{Mutex, MutexGuard};

use crate::machine::Machine;

const SLICE: Duration = Duration::from_micros(500);

/// Lowers the priority of this thread, which moves data in bulk, and of those that it starts. Where
/// cores are short, the kernel would otherwise keep the service's threads waiting behind several.
pub(crate) fn give_way() {
    // Elsewhere, a priority is the whole process's.
    #[cfg(target_os = "linux")]
    {
        /// About a third of an ordinary thread's share of a busy core.
        const NICER_BY: i32 = 5;
        // A sandbox may refuse, which costs only latency.
        let _ = rustix::process::nice(NICER_BY);
    }
}

#[derive(Clone)]
pub(crate) struct Pace {
    machine: Arc<dyn Machine>,
    /// Since the last yield.
    worked: Arc<Mutex<Duration>>,
}

pub(crate) struct Turn<'a> {
    machine: &'a dyn Machine,
    worked: MutexGuard<'a, Duration>,
    began: Instant,
}

impl Pace {
    pub fn new(machine: Arc<dyn Machine>) -> Self {
        Self { machine, worked: Arc::default() }
    }

    /// For one more actor.
    pub fn share(&self) -> Self {
        if Handle::current().metrics().num_workers() == 1 {
            self.clone()
        } else {
            Self::new(self.machine.clone())
        }
    }

    pub async fn turn(&self) -> Turn<'_> {
        let (machine, worked) = (&*self.machine, self.worked.lock().await);
        Turn { machine, worked, began: machine.stopwatch() }
    }
}

impl Turn<'_> {
    pub fn is_over(&self) -> bool {
        self.machine.stopwatch() - self.began >= SLICE
    }

    pub async fn end(mut self) {
        *self.worked += self.machine.stopwatch() - self.began;
        if *self.worked >= SLICE {
            *self.worked = Duration::ZERO;
            tokio::task::yield_now().await;
        }
    }
}
