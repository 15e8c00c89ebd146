//! All that an instance takes from outside: time, chance, its cluster and its disk. A simulation
//! brings its own, so that a seed decides everything.

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use millbeck_core::Timestamp;
use millbeck_stores::Gate;
use uuid::Uuid;

use crate::blocking::Blocking;
use crate::checkpoint::{Disk, Files};
use crate::cluster::{self, Cluster, Result};
use crate::config::Config;
use crate::pace::give_way;

pub(crate) type OpenFiles = Box<dyn FnOnce(Option<Gate>) -> Result<Files> + Send>;

#[async_trait]
pub(crate) trait Machine: Send + Sync {
    fn now(&self) -> Timestamp;

    /// For how long work takes. Waits go by tokio's clock.
    fn stopwatch(&self) -> Instant;

    fn fresh_uuid(&self) -> Uuid;

    fn connect(&self, config: &Arc<Config>) -> Arc<dyn Cluster>;

    async fn open_disk(&self, open: OpenFiles) -> Result<Disk>;
}

pub(crate) struct Real;

#[async_trait]
impl Machine for Real {
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn stopwatch(&self) -> Instant {
        Instant::now()
    }

    fn fresh_uuid(&self) -> Uuid {
        Uuid::new_v4()
    }

    fn connect(&self, config: &Arc<Config>) -> Arc<dyn Cluster> {
        cluster::connect(config)
    }

    async fn open_disk(&self, open: OpenFiles) -> Result<Disk> {
        let create = || {
            give_way();
            open(None)
        };
        Blocking::spawn("disk", create).await
    }
}
