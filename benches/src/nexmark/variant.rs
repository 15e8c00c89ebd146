//! The sides, and the settings that each is tried with.

use std::process::Command;

use anyhow::Result;
use clap::builder::PossibleValuesParser;

use super::Options;
use super::queries::Query;
use super::side::Job;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Millbeck,
    /// Kafka Streams.
    Java,
    Flink,
}

impl Side {
    pub const ALL: [Self; 3] = [Self::Millbeck, Self::Java, Self::Flink];

    pub fn name(self) -> &'static str {
        match self {
            Self::Millbeck => "millbeck",
            Self::Java => "java",
            Self::Flink => "flink",
        }
    }
}

pub struct Variant {
    pub name: &'static str,
    pub side: Side,
    /// The system properties that are set to `true`. The classes in `benches/java/nexmark` give them their meaning.
    switches: &'static [&'static str],
    /// False for the queries on which it could not differ from another variant.
    pub suits: fn(Query) -> bool,
}

/// Each side's likeliest winners come first, so that its other variants can be abandoned early.
pub static VARIANTS: [Variant; 9] = [
    Variant::new("millbeck", Side::Millbeck, &[], |_| true),
    Variant::new("java-memory-tuned", Side::Java, &["tuned", "memory"], has_state_besides_joins),
    Variant::new("java-tuned", Side::Java, &["tuned"], |_| true),
    Variant::new("java-default", Side::Java, &[], |_| true),
    Variant::new("java-no-grace", Side::Java, &["graceless"], Query::is_windowed),
    Variant::new("flink-heap-tuned", Side::Flink, &["tuned"], |_| true),
    Variant::new("flink-rocksdb-tuned", Side::Flink, &["tuned", "rocksdb"], has_state),
    Variant::new("flink-heap-default", Side::Flink, &[], |_| true),
    Variant::new("flink-rocksdb-default", Side::Flink, &["rocksdb"], has_state),
];

/// The JVM's options in the tuned variants.
const TUNED_JVM: [&str; 3] = ["-XX:+UseParallelGC", "-Xms2g", "-Xmx4g"];

fn has_state(query: Query) -> bool {
    !matches!(query, Query::Q0 | Query::Q1 | Query::Q2)
}

fn has_state_besides_joins(query: Query) -> bool {
    query.is_updating() || query.is_windowed()
}

/// Accepts the name of a side or of a variant.
pub fn names() -> PossibleValuesParser {
    let peers = VARIANTS.iter().filter(|it| it.side != Side::Millbeck).map(|it| it.name);
    PossibleValuesParser::new(Side::ALL.map(Side::name).into_iter().chain(peers))
}

impl Variant {
    const fn new(
        name: &'static str,
        side: Side,
        switches: &'static [&'static str],
        suits: fn(Query) -> bool,
    ) -> Self {
        Self { name, side, switches, suits }
    }

    pub fn command(&self, options: &Options, job: &Job) -> Result<Command> {
        let mut command = match self.side {
            Side::Millbeck => {
                let mut command = Command::new(std::env::current_exe()?);
                command.args(["side", "nexmark"]);
                command
            }
            Side::Java => self.java(&options.classpath, "StreamsNexmark", job),
            Side::Flink => self.java(&options.flink_classpath, "FlinkNexmark", job),
        };
        command.args(job.arguments());
        Ok(command)
    }

    fn java(&self, classpath: &str, class: &str, job: &Job) -> Command {
        let mut command = Command::new("java");
        command.args(["-cp", classpath, "-Dorg.slf4j.simpleLogger.defaultLogLevel=error"]);
        // A JVM that is killed leaves the libraries that it has unpacked behind.
        command.arg(format!("-Djava.io.tmpdir={}", job.state_dir.display()));
        // A compiler thread that ended could no longer be told from the rest of the process.
        command.arg("-XX:-UseDynamicNumberOfCompilerThreads");
        if self.switches.contains(&"tuned") {
            command.args(TUNED_JVM);
        }
        command.args(self.switches.iter().map(|switch| format!("-D{switch}=true"))).arg(class);
        command
    }
}
