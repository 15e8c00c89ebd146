//! `millbeck`, the command-line tool. `docs/cli.md` is its manual.

mod connect;
mod inspect;
mod reset;
mod savepoint;
mod show;
mod status;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::show::Screen;

/// Shows, saves, restores, resets and inspects Millbeck applications
#[derive(Parser)]
#[command(name = "millbeck", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: connect::Options,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// An application's instances, their tasks and standbys, and its lag
    Status(status::Options),
    /// Move a stopped application's input offsets, and delete its internal topics
    Reset(reset::Options),
    /// Copy an application's offsets and state, or put such a copy back
    #[command(subcommand)]
    Savepoint(savepoint::Command),
    /// The stores in a state directory, or the entries of one
    Inspect(inspect::Options),
}

fn run(Arguments { command, connection, json }: Arguments) -> Result<()> {
    let screen = &mut Screen::new(json);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Status(options) => status::run(options, &connection, screen).await,
            Command::Reset(options) => reset::run(options, &connection, screen).await,
            Command::Savepoint(command) => savepoint::run(command, &connection, screen).await,
            Command::Inspect(options) => inspect::run(&options, screen),
        }
    });
    // A call that has timed out may still be waiting for the broker.
    runtime.shutdown_background();
    outcome.and(screen.finish())
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "millbeck: {}", show::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
