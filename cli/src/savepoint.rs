//! `millbeck savepoint`: creates, restores, lists and inspects copies of an application's offsets and state.

use anyhow::Result;
use millbeck_core::Timestamp;
use millbeck_runtime::savepoint::{Location, Restore, RestorePlan, Savepoint, UnsavedStore};
use serde_json::{Value, json};

use crate::connect::{self, Application};
use crate::show::{Screen, or_dash, printable, progress};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy an application, which may be running, into a new folder
    Create {
        #[command(flatten)]
        application: Application,
        /// Where to make that folder: a path, file:///PATH or s3://BUCKET/PREFIX
        #[arg(long, value_name = "URL")]
        to: String,
    },
    /// Replace a stopped application's offsets and state with a savepoint's
    Restore(RestoreOptions),
    /// The savepoints under a URL
    List {
        /// What `create` was given as --to
        url: String,
    },
    /// Check every file of a savepoint, and show what it holds
    Inspect {
        /// The savepoint's folder
        url: String,
    },
}

#[derive(clap::Args)]
pub struct RestoreOptions {
    #[command(flatten)]
    application: Application,
    /// The savepoint's folder, which can be of another application
    #[arg(long, value_name = "URL")]
    from: String,
    /// Move the state to so many partitions, which its input has now
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    partitions: Option<u32>,
    /// Give that count also to these repartitions, whose counts the topology fixes
    #[arg(long, value_delimiter = ',', value_name = "NAME", requires = "partitions")]
    resize: Vec<String>,
    /// Stores of the Processor API whose keys are their records' keys
    #[arg(long, value_delimiter = ',', value_name = "STORE", requires = "partitions")]
    keyed_by_record: Vec<String>,
    /// Carry the plan out
    #[arg(long)]
    execute: bool,
    /// Only show the plan, which is the default
    #[arg(long, conflicts_with = "execute")]
    dry_run: bool,
}

pub async fn run(
    command: Command,
    connection: &connect::Options,
    screen: &mut Screen,
) -> Result<()> {
    match command {
        Command::Create { application, to } => {
            let (config, parent) = (connection.config(&application)?, Location::parse(&to)?);
            let savepoint =
                Savepoint::create(&config, &parent, &progress("Copying records")).await?;
            match screen.json {
                true => screen.json_line(&summary(&savepoint)),
                // Nothing else is printed, so that a script can take the URL.
                false => screen.line(printable(&savepoint.location().to_string())),
            }
            Ok(())
        }
        Command::Restore(options) => restore(options, connection, screen).await,
        Command::List { url } => list(&Location::parse(&url)?, screen).await,
        Command::Inspect { url } => inspect(&Location::parse(&url)?, screen).await,
    }
}

fn date(time: Timestamp) -> String {
    jiff::Timestamp::from_millisecond(time.as_millis())
        .map_or(time.to_string(), |it| it.to_string())
}

fn summary(savepoint: &Savepoint) -> Value {
    json!({
        "url": savepoint.location().to_string(), "application": savepoint.application_id(),
        "created": savepoint.created(), "bytes": savepoint.bytes(),
    })
}

async fn restore(
    options: RestoreOptions,
    connection: &connect::Options,
    screen: &mut Screen,
) -> Result<()> {
    let config = connection.config(&options.application)?;
    let savepoint = Savepoint::open(&Location::parse(&options.from)?).await?;
    let restore = options.partitions.into_iter().fold(Restore::new(), Restore::partitions);
    let restore = options.resize.iter().fold(restore, |it, name| it.resize(name));
    let restore = options.keyed_by_record.iter().fold(restore, |it, name| it.keyed_by_record(name));
    let plan = savepoint.plan_restore(&config, restore, &progress("Checking files")).await?;
    if !screen.json {
        let (id, of, created) =
            (config.application_id(), savepoint.application_id(), date(savepoint.created()));
        screen.line(printable(&format!(
            "The plan for {id}, from the savepoint of {of} at {created}:"
        )));
        show_plan(&plan, screen);
    }
    if options.execute {
        plan.execute(&progress("Restoring files")).await?;
    }
    match (screen.json, options.execute) {
        (true, executed) => {
            let mut plan = json!(plan);
            plan["executed"] = executed.into();
            screen.json_line(&plan);
        }
        (false, true) => screen.line("\nDone. The output topics are as they were."),
        (false, false) => screen.line("\nNothing has changed. Add --execute to carry this out."),
    }
    Ok(())
}

fn show_plan(plan: &RestorePlan, screen: &mut Screen) {
    let moves = plan.offsets.iter();
    let moves = moves
        .map(|it| [it.topic.clone(), it.partition.to_string(), or_dash(it.from), or_dash(it.to)]);
    screen.table(["INPUT", "PARTITION", "FROM", "TO"], moves);
    screen.table(["DELETE"], plan.delete.iter().map(|topic| [topic.clone()]));
    let created = plan.create.iter().map(|it| {
        let before =
            (it.saved_partitions != it.partitions).then(|| format!("{} to ", it.saved_partitions));
        let partitions = format!("{}{}", before.unwrap_or_default(), it.partitions);
        [it.topic.clone(), partitions, it.records.to_string()]
    });
    screen.table(["CREATE", "PARTITIONS", "RECORDS"], created);
    show_unsaved(&plan.unsaved, screen);
    screen.flush();
}

fn show_unsaved(stores: &[UnsavedStore], screen: &mut Screen) {
    let rows = stores.iter().map(|it| {
        let filled = it.filled_from.as_ref().map(|topic| format!("is filled from {topic}"));
        [it.store.clone(), filled.unwrap_or("starts empty".into())]
    });
    screen.table(["STORE WITH NO CHANGELOG", "AFTER A RESTORE"], rows);
}

async fn list(parent: &Location, screen: &mut Screen) -> Result<()> {
    let (mut whole, mut broken, mut all) = (Vec::new(), Vec::new(), Vec::new());
    for listed in Savepoint::list(parent).await? {
        let url = listed.location.to_string();
        match listed.savepoint {
            Ok(it) => {
                all.push(summary(&it));
                whole.push([
                    url,
                    it.application_id().into(),
                    date(it.created()),
                    it.bytes().to_string(),
                ]);
            }
            Err(error) => {
                all.push(json!({ "url": url, "error": error.to_string() }));
                broken.push([url]);
            }
        }
    }
    if screen.json {
        screen.json_line(&all);
        return Ok(());
    }
    screen.line(printable(&format!("Savepoints under {parent}: {}", whole.len())));
    screen.table(["URL", "APPLICATION", "CREATED", "BYTES"], whole);
    screen.table(["UNFINISHED OR UNREADABLE"], broken);
    Ok(())
}

async fn inspect(location: &Location, screen: &mut Screen) -> Result<()> {
    let savepoint = Savepoint::open(location).await?;
    let contents = savepoint.inspect(&progress("Checking files")).await?;
    if screen.json {
        let mut all = summary(&savepoint);
        (all["inputs"], all["topics"]) = (json!(contents.inputs), json!(contents.topics));
        all["unsaved"] = json!(contents.unsaved);
        screen.json_line(&all);
        return Ok(());
    }
    let (of, created, bytes) =
        (savepoint.application_id(), date(savepoint.created()), savepoint.bytes());
    screen.line(printable(&format!(
        "A savepoint of {of} at {created}. Its {bytes} bytes of records are intact."
    )));
    let inputs = contents.inputs.iter().map(|it| {
        [
            it.topic.clone(),
            it.partition.to_string(),
            it.offset.to_string(),
            or_dash(it.time.map(date)),
        ]
    });
    screen.table(["INPUT", "PARTITION", "OFFSET", "TIME"], inputs);
    let topics = contents.topics.iter();
    let topics =
        topics.map(|it| [it.topic.clone(), it.partitions.to_string(), it.records.to_string()]);
    screen.table(["INTERNAL TOPIC", "PARTITIONS", "RECORDS"], topics);
    show_unsaved(&contents.unsaved, screen);
    Ok(())
}
