//! One instance of an application, on the real runtime and a simulated machine. It runs only during a
//! *tick*, one step of simulated time.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use millbeck_core::Error;
use millbeck_processor::topology::Topology;
use millbeck_stores::{
    Blob, ByteStore, Home, KeyRange, Log, Now, Selection, StoreSpec, TimeBounds, View,
};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use super::broker::BOOTSTRAP_SERVERS;
use super::host::{DiskFault, Host};
use super::lock;
use super::network::{Link, REQUEST_TIMEOUT, Weather};
use super::world::{Shared, TICK, World, paused_runtime, run_for_a_tick};
use crate::app::drain::drain;
use crate::base::blocking::crashed;
use crate::cluster::Result;
use crate::state::live_tasks::{Role, TaskView};
use crate::{Application, ConfigBuilder, Handle};

/// A simulated process. Dropping it is a crash: nothing more is sent or written.
pub struct Process {
    host: Arc<Host>,
    runtime: Runtime,
    /// The simulated time at this process's last tick.
    clock: Duration,
    handle: Arc<OnceLock<Handle>>,
    outcome: JoinHandle<Result<()>>,
}

impl Process {
    /// Creates the process, which starts its application at its first tick.
    pub fn spawn(world: &World, topology: Topology, config: ConfigBuilder) -> anyhow::Result<Self> {
        let (process, (weather, crashed)) = (world.shared.roll(0..u64::MAX), Default::default());
        let host =
            Arc::new(Host::new(Link { world: world.shared.clone(), process, weather, crashed }));
        let config = config
            .bootstrap_servers(BOOTSTRAP_SERVERS)
            .set("request.timeout.ms", 2 * REQUEST_TIMEOUT.as_millis());
        let config = config.set("socket.connection.setup.timeout.ms", REQUEST_TIMEOUT.as_millis());
        let mut config = config.connector(host.clone()).build()?;
        config.environment = host.clone();
        let (runtime, handle) = (paused_runtime(process)?, Arc::<OnceLock<Handle>>::default());
        let started = handle.clone();
        let outcome = runtime.spawn(async move {
            let application = Application::start(topology, config).await?;
            let _ = started.set(application.handle());
            application.run_until(std::future::pending::<()>()).await
        });
        Ok(Self { host, runtime, clock: world.elapsed(), handle, outcome })
    }

    /// The application's handle, or `None` until the application has started.
    pub fn handle(&self) -> Option<&Handle> {
        self.handle.get()
    }

    /// Runs the process for one tick. Call this after `World::tick`. Returns the outcome if the process has
    /// ended, which is `Ok` after a simulated crash.
    pub fn tick(&mut self) -> Option<std::result::Result<(), Error>> {
        let world = &self.host.link.world;
        let now = *lock(&world.elapsed);
        let frozen = (now - std::mem::replace(&mut self.clock, now)).saturating_sub(TICK);
        if !frozen.is_zero() {
            self.runtime.block_on(async { tokio::time::advance(frozen).await });
        }
        run_for_a_tick(&self.runtime);
        while world.chance(0.6) {
            lock(&self.host.disk).iter_mut().for_each(|step| step());
        }
        if self.host.link.crashed.load(Ordering::Relaxed) {
            return Some(Ok(()));
        }
        let outcome = self.outcome.is_finished().then(|| (&mut self.outcome).now_or_never())??;
        Some(outcome.map_err(crashed).flatten())
    }

    /// Starts a wait like [`Application::drain`], which runs in the next ticks. `None` until the
    /// application has started.
    pub fn drain(&self) -> Option<JoinHandle<std::result::Result<(), Error>>> {
        let handle = self.handle()?.clone();
        Some(self.runtime.spawn(async move { drain(&handle).await }))
    }

    /// Sets the delays and losses of the process's later requests.
    pub fn set_weather(&self, weather: Weather) {
        *lock(&self.host.link.weather) = weather;
    }

    /// Makes the disk fail after the given number of accesses. `None` repairs the disk.
    pub fn set_disk_fault(&self, fault: Option<(DiskFault, u32)>) {
        *lock(&self.host.fuse) = fault;
    }

    /// Makes the tasks and standbys compare their stores with their changelogs or source topics, in the
    /// next ticks. A store must hold exactly the records before its mark, the offset that it records as
    /// reached. `lagging` counts each active task until its stores are seen to reflect their whole logs.
    pub fn compare_stores(&self, lagging: Option<&Arc<AtomicUsize>>) {
        let Some(handle) = self.handle() else { return };
        for role in [Role::Active, Role::Standby] {
            for task in handle.stores.live_tasks.live(role) {
                let (handle, world) = (handle.clone(), self.host.link.world.clone());
                let lagging = lagging.filter(|_| role == Role::Active).cloned();
                if let Some(lagging) = &lagging {
                    lagging.fetch_add(1, Ordering::Relaxed);
                }
                let compare = move |view: TaskView<'_>| {
                    // A read error from the disk does not count as a difference.
                    let first_that_differs = |whole| {
                        let mut stores = view.state.stores.iter();
                        stores.find(|store| differs(&world, store, whole).unwrap_or(false))
                    };
                    if let Some(store) = first_that_differs(false) {
                        let name = &store.spec().name;
                        world.note_violation(format!(
                            "{name:?} of {role:?} {task} was not as its log"
                        ));
                    }
                    if let Some(lagging) = lagging
                        && first_that_differs(true).is_none()
                    {
                        lagging.fetch_sub(1, Ordering::Relaxed);
                    }
                };
                self.runtime.spawn(async move {
                    handle.stores.live_tasks.visit(task, role, compare).await
                });
            }
        }
    }
}

fn differs(world: &Shared, store: &ByteStore, whole: bool) -> Result<bool> {
    let (Log::Changelog(log) | Log::Source(log)) = &store.spec().log else { return Ok(false) };
    let mark = store.mark().and_then(|mark| mark.positions.first().copied());
    let end = if whole { i64::MAX } else { mark.unwrap_or(0) };
    let mut logged = ByteStore::new(StoreSpec { home: Home::Memory, ..store.spec().clone() });
    // Give the rebuilt store the same time, so that both expire the same rows.
    let time = store.time(View::Committed);
    *logged.bounds_mut() = TimeBounds { watermark: time, ..TimeBounds::default() };
    for batch in world.cluster.committed_batches(log) {
        let mut wanted = batch.iter().filter(|&(_, &offset)| offset < end);
        wanted.try_for_each(|(record, _)| logged.restore(record))?;
    }
    logged.advance_restored_time(time);
    let rows = |store: &ByteStore| -> Result<Vec<(Blob, Blob)>> {
        store.scan(View::Committed, Selection::plain(KeyRange::default()), Now::default()).collect()
    };
    Ok(rows(store)? != rows(&logged)?)
}

impl Drop for Process {
    fn drop(&mut self) {
        self.host.link.crashed.store(true, Ordering::Relaxed);
        // Dropping the disk closes the process's files, and unlocks its state directory.
        lock(&self.host.disk).take();
    }
}
