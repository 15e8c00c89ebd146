//! The application that `scripts/upgrade` replaces while it runs. This one file is built against the working
//! tree and against an earlier commit, so it uses only the API that both have.
//!
//! Its arguments are `key=value` settings. It prints a status line ten times a second, and closes when its
//! standard input ends. `tests/chaos/src/bin/upgrade/model.rs` describes its input and its results.

use std::time::Duration;

use millbeck::dsl::{JoinWindows, SessionWindows, Stream, StreamsBuilder, Table, TimeWindows};
use millbeck::serdes::{EpochMillis, Utf8};
use millbeck::{
    Application, Config, Context, Every, KeyValue, Optimization, Processor, Record, Result, State,
    StoreBuilder, Timestamp, Topology, Windowed,
};

/// Longer than the lead of one input partition over another, which the run bounds. Behind a repartition,
/// earlier versions drop what is further behind than the grace.
const GRACE: Duration = Duration::from_secs(12);
const SECOND: Duration = Duration::from_secs(1);

/// Keeps each payment for three seconds of stream time, and then forwards it under its account and number.
struct Settle(KeyValue<String, Timestamp>);

impl Processor for Settle {
    type In = Record<String, String>;
    type Out = Record<String, String>;

    fn init(&mut self, ctx: &mut Context<'_, Self>) -> Result<()> {
        ctx.schedule(Every::stream_time(SECOND), Self::forward_due).map(drop)
    }

    fn process(&mut self, ctx: &mut Context<'_, Self>, payment: Self::In) -> Result<()> {
        let key = format!("{} {}", payment.key, payment.value);
        ctx.store(self.0).put(&key, &(payment.timestamp + 3 * SECOND))
    }
}

impl Settle {
    fn forward_due(&mut self, ctx: &mut Context<'_, Self>, now: Timestamp) -> Result<()> {
        let mut pending = self.0.cursor();
        while let Some((key, due)) = pending.next(ctx)? {
            if due <= now {
                ctx.store(self.0).delete(&key)?;
                let number = key.split(' ').skip(1).collect();
                ctx.forward(Record::new(key, number, due))?;
            }
        }
        Ok(())
    }
}

/// The payments whose numbers pass the test.
fn only(payments: &Stream<String, String>, test: fn(u64) -> bool) -> Stream<String, String> {
    payments.filter(move |_, number| Ok(test(number.parse()?)))
}

fn concatenate(numbers: String, more: String) -> Result<String> {
    Ok(format!("{numbers} {more}"))
}

fn topology(id: &str) -> Result<Topology> {
    let builder = StreamsBuilder::new();
    let report = |kind: &'static str, results: Stream<String, String>| {
        let labelled = results.select_key(move |key, _| Ok(format!("{kind} {key}")));
        labelled.with_key_serde(Utf8).to(format!("{id}-results"));
    };
    let report_windows = |kind, windows: Table<Windowed<String>, String>| {
        let keyed = windows.updates().select_key(|Windowed { key, start, end }, _| {
            Ok(format!("{key} {} {}", start.as_millis(), end.as_millis()))
        });
        report(kind, keyed.with_key_serde(Utf8));
    };

    // Before the repartition, since earlier versions give a record that is out of order as unmatched.
    let by_order = builder.stream(format!("{id}-payments"), Utf8, Utf8);
    let orders = only(&by_order, |number| number % 3 != 1).left_join(
        &only(&by_order, |number| number % 3 == 1),
        JoinWindows::within(SECOND).grace(GRACE),
        "orders",
        |_, first, second| Ok(second.map_or(first.clone(), |second| format!("{first} {second}"))),
    );
    report("order", orders.with_value_serde(Utf8));

    let by_account = by_order
        .select_key(|_, number| {
            let number: u64 = number.parse()?;
            Ok((number / 100 % 4 * 25 + number % 25).to_string())
        })
        .with_key_serde(Utf8)
        .repartition("by-account");
    let accounts = by_account.group_by_key();
    report("history", accounts.reduce(concatenate, "histories").updates());

    let windows = || accounts.windowed_by(TimeWindows::tumbling(3 * SECOND).grace(GRACE));
    report_windows("window", windows().emit_on_close().reduce(concatenate, "windows"));
    let updated = windows().reduce(concatenate, "suppressed-windows");
    report_windows("suppressed-window", updated.suppress_until_window_closes("window-buffer"));

    let sessions = || accounts.windowed_by(SessionWindows::of_gap(SECOND).grace(GRACE));
    report_windows("session", sessions().emit_on_close().reduce(concatenate, "sessions"));
    let updated = sessions().reduce(concatenate, "suppressed-sessions");
    report_windows("suppressed-session", updated.suppress_until_window_closes("session-buffer"));

    let pairs = only(&by_account, |number| number % 50 < 25).join(
        &only(&by_account, |number| number % 50 >= 25),
        JoinWindows::lopsided(Duration::ZERO, Duration::from_millis(300)).grace(GRACE),
        "pairs",
        |_, first, second| Ok((first.clone(), format!("{first} {second}"))),
    );
    report("pair", pairs.map(|_, pair| Ok(pair)).with_key_serde(Utf8).with_value_serde(Utf8));

    let pending = builder.store(StoreBuilder::key_value("pending", Utf8, EpochMillis));
    let settled = by_account.process("settle", move |node| {
        let pending = node.attach(&pending);
        move || Settle(pending)
    });
    report("settled", settled.with_key_serde(Utf8).with_value_serde(Utf8));
    Ok(builder.build(Optimization::NONE)?)
}

/// The running tasks, the standbys, the changelog records replayed, and the stores rebuilt.
fn print_status(application: &Application) {
    let (stats, metadata) = (application.stats(), application.metadata());
    let is_running = application.state() == State::Running;
    let own = metadata.instances.iter().find(|instance| instance.is_local && is_running);
    let (active, standbys) = own.map_or((0, 0), |own| (own.active.len(), own.standby.len()));
    println!("{active} {standbys} {} {}", stats.restored + stats.replicated, stats.rebuilt_stores);
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    tracing_subscriber::fmt()
        .with_env_filter("info")
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .init();
    let arguments = Vec::from_iter(std::env::args());
    let settings = arguments.iter().filter_map(|argument| argument.split_once('='));
    let config = settings.fold(Config::builder(""), |config, (key, value)| config.set(key, value));
    let config = config.build()?;
    let application = Application::start(topology(config.application_id())?, config).await?;
    let input = std::thread::spawn(|| std::io::read_to_string(std::io::stdin()));
    while !input.is_finished() {
        print_status(&application);
        tokio::select! {
            () = tokio::time::sleep(SECOND / 10) => {}
            error = application.failed() => return Err(error.into()),
        }
    }
    Ok(application.close().await?)
}
