//! Millbeck's side, and the counting processor of the workloads that are not in the DSL.

use std::sync::Arc;

use millbeck::serdes::{Bytes, I64};
use millbeck::{
    Application, Change, Config, ConfigBuilder, Context, KeyValue, Processor, Record, Result,
    Shadow, StoreBuilder, Topology, Ttl,
};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::job::{Job, Progress, QUIET, SESSION_TIMEOUT, TTL, Workload, name};

type Raw = Record<Vec<u8>, Vec<u8>>;

/// Reports progress, and asks for the last commit rather than idle until its interval is over.
#[derive(Clone)]
struct Meter {
    /// `None` for a workload that is not measured by its records.
    progress: Option<Arc<Progress>>,
    ends: Vec<i64>,
    uncounted: i64,
    all_expired: Arc<Notify>,
}

impl Meter {
    fn note(&mut self, ctx: &mut Context<'_, impl Processor>) {
        let Some(progress) = &self.progress else { return };
        self.uncounted += 1;
        let last = ctx.origin().is_some_and(|at| at.offset + 1 == self.ends[at.partition as usize]);
        if (last || self.uncounted == 1000) && progress.add(std::mem::take(&mut self.uncounted)) {
            ctx.request_commit();
        }
    }
}

struct Count {
    meter: Meter,
    counts: KeyValue<Vec<u8>, i64>,
}

impl Processor for Count {
    type In = Raw;
    type Out = Record<Vec<u8>, i64>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        ctx.on_change(self.counts, |this, ctx, change: Record<_, Change<i64>>| {
            if change.value.new.is_none()
                && this.meter.progress.as_ref().is_some_and(|it| it.add(1))
            {
                this.meter.all_expired.notify_one();
            }
            ctx.forward(change.map_value(|count| count.new.unwrap_or(0)))
        })
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, record: Raw) -> Result<()> {
        self.meter.note(ctx);
        let mut counts = ctx.store(self.counts);
        let count = counts.get(&record.key)?.unwrap_or(0);
        counts.put(&record.key, &(count + 1))
    }
}

pub fn topology(job: &Job, all_expired: Arc<Notify>) -> Result<Topology> {
    let mut builder = Topology::builder();
    let progress =
        (!matches!(job.workload, Workload::Failover | Workload::Shadow | Workload::Timer))
            .then(|| Arc::new(Progress::new(job)));
    let meter = Meter { progress, ends: job.ends.clone(), uncounted: 0, all_expired };
    let input = builder.source(&*job.input, Bytes, Bytes);
    let store = StoreBuilder::key_value("counts", Bytes, I64);
    // The cache would leave out the keys that come and go within the last commit.
    let store = builder.store(if job.expiring > 0 {
        store.ttl(Ttl::stream_time(TTL))
    } else {
        store.with_cache()
    });
    let mut count = builder.processor("count", input);
    let counts = count.attach(&store);
    let updates = count.build(move || Count { meter: meter.clone(), counts });
    builder.sink(job.application_id.as_str(), updates, Bytes, I64);
    Ok(builder.build()?)
}

pub fn config(job: &Job) -> Result<Config> {
    let config = Config::builder(&job.application_id)
        .bootstrap_servers(&job.broker)
        .state_dir(&job.state_dir);
    let mut config = config.set("processing.guarantee", name(&job.guarantee));
    config = job.settings().fold(config, |config, (key, value)| config.set(key, value));
    if job.workload == Workload::Failover {
        config = config.standby_replicas(1).session_timeout(SESSION_TIMEOUT);
    }
    if job.workload == Workload::Restore {
        config = crate::dsl::reporting_restores(config);
    }
    build_with_overrides(config)
}

/// Adds the settings in the file that `MILLBECK_BENCH_PROPERTIES` names, if it names one.
pub fn build_with_overrides(mut config: ConfigBuilder) -> Result<Config> {
    if let Some(file) = std::env::var_os("MILLBECK_BENCH_PROPERTIES") {
        config = config.properties_file(file)?;
    }
    Ok(config.build()?)
}

/// Also sends the process's warnings to its standard error.
pub fn runtime(workers: usize) -> Result<Runtime> {
    tracing_subscriber::fmt().with_env_filter("warn").with_writer(std::io::stderr).init();
    Ok(tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?)
}

pub fn run(job: Job) -> Result<()> {
    let runtime = runtime(job.workers)?;
    let config = config(&job)?;
    runtime.block_on(async {
        if crate::dsl::has(job.workload) {
            return crate::dsl::run(&job, config).await;
        }
        let all_expired = Arc::new(Notify::new());
        let topology = topology(&job, all_expired.clone())?;
        if job.workload == Workload::Shadow {
            return take_over(Shadow::start(topology, config).await?).await;
        }
        let application = Application::start(topology, config).await?;
        if job.workload == Workload::Failover {
            return report_until_terminated(application).await;
        }
        // A sweep moves no offset, so only a close shows that its last tombstone is committed.
        application.run_until(all_expired.notified()).await?;
        println!("closed");
        std::future::pending().await
    })
}

/// Says `ready` once it has caught up, and once it is running, how many records it has replayed.
async fn take_over(shadow: Shadow) -> Result<()> {
    shadow.caught_up().await?;
    println!("ready");
    shadow.vacated(QUIET).await?;
    let application = shadow.go_live().await?;
    while application.stats().commits == 0 || application.state() != millbeck::State::Running {
        tokio::select! {
            () = tokio::time::sleep(std::time::Duration::from_millis(100)) => {}
            error = application.failed() => return Err(error.into()),
        }
    }
    println!("restored {}", application.stats().restored);
    Err(application.failed().await.into())
}

/// Prints its active tasks, its copies of tasks and their highest lag, twice a second.
async fn report_until_terminated(application: Application) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    loop {
        let own = application.metadata().instances.into_iter().filter(|it| it.is_local);
        let lags = Vec::from_iter(
            own.flat_map(|it| it.active.into_values().chain(it.standby.into_values())).flatten(),
        );
        println!(
            "status {} {} {}",
            application.tasks().len(),
            lags.len(),
            lags.iter().max().unwrap_or(&0)
        );
        tokio::select! {
            () = tokio::time::sleep(std::time::Duration::from_millis(500)) => {}
            _ = terminate.recv() => break,
            _ = application.failed() => break,
        }
    }
    Ok(application.close().await?)
}
