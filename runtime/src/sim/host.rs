//! The machine of one simulated process: its clocks, its random ids, its disk and its link to the cluster.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use millbeck_core::Timestamp;
use millbeck_stores::Access;
use uuid::Uuid;

use super::broker::SimulatedHost;
use super::client::Client;
use super::lock;
use super::network::Link;
use super::world::START;
use crate::base::blocking::Blocking;
use crate::base::disk::Disk;
use crate::base::environment::{Environment, OpenFiles};
use crate::clients::batch;
use crate::clients::memory::Connection;
use crate::cluster::{Cluster, Result};
use crate::config::Config;

/// How a simulated disk fails, once a set number of accesses have succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskFault {
    /// The process crashes instead of making that write.
    Crash,
    /// That write fails, and so does every later one.
    Full,
    /// That write fails, and no other.
    BadWrite,
    /// That read fails, and no other.
    BadRead,
}

/// The pending disk fault, and how many accesses succeed before it strikes.
pub(super) type Fuse = Arc<Mutex<Option<(DiskFault, u32)>>>;

pub(super) struct Host {
    pub link: Arc<Link>,
    pub fuse: Fuse,
    /// Runs one of the disk thread's jobs.
    pub disk: Mutex<Option<Box<dyn FnMut() + Send>>>,
    stopwatch: Mutex<Instant>,
}

impl Host {
    pub fn new(link: Link) -> Self {
        let (fuse, disk) = Default::default();
        Self { link: Arc::new(link), fuse, disk, stopwatch: Mutex::new(Instant::now()) }
    }
}

/// Decides whether one disk access succeeds, and counts down to the pending fault.
fn pass(link: &Link, fuse: &Fuse, access: Access) -> io::Result<()> {
    if link.crashed.load(Ordering::Relaxed) {
        return Err(io::Error::other("the process has crashed"));
    }
    let mut fuse = lock(fuse);
    let Some((fault, left)) = &mut *fuse else { return Ok(()) };
    if (*fault == DiskFault::BadRead) != (access == Access::Read) {
        return Ok(());
    }
    if *left > 0 {
        *left -= 1;
        return Ok(());
    }
    match fault {
        DiskFault::Full => return Err(io::ErrorKind::StorageFull.into()),
        DiskFault::Crash => link.crashed.store(true, Ordering::Relaxed),
        DiskFault::BadWrite | DiskFault::BadRead => *fuse = None,
    }
    Err(io::Error::other("a simulated disk error"))
}

#[async_trait]
impl Environment for Host {
    fn now(&self) -> Timestamp {
        START + *lock(&self.link.world.elapsed)
    }

    /// Advances by a random amount at each reading, so that an actor's time slice can end at any record.
    fn stopwatch(&self) -> Instant {
        let mut stopwatch = lock(&self.stopwatch);
        *stopwatch += Duration::from_micros(self.link.world.roll(0..100));
        *stopwatch
    }

    fn fresh_uuid(&self) -> Uuid {
        Uuid::from_u64_pair(self.link.process, self.link.world.roll(0..u64::MAX))
    }

    async fn open_disk(&self, open: OpenFiles) -> Result<Disk> {
        let (link, fuse) = (self.link.clone(), self.fuse.clone());
        let files = open(Some(Arc::new(move |access| pass(&link, &fuse, access))))?;
        let (disk, step) = Blocking::stepped(files);
        *lock(&self.disk) = Some(Box::new(step));
        Ok(disk)
    }
}

impl crate::config::Connector for Host {
    fn connect(&self, config: &Arc<Config>) -> Arc<dyn Cluster> {
        let broker = Connection::new(&self.link.world.cluster, config);
        let host: Arc<dyn millbeck_wire::Host> = Arc::new(SimulatedHost(self.link.clone()));
        let new_host = Arc::new(move |_: &Config, _, _| Ok(host.clone()));
        let batches = Arc::new(batch::Connection::new(config, Arc::new(broker.clone()), new_host));
        Arc::new(Client { link: self.link.clone(), broker, batches, config: config.clone() })
    }
}
