//! Runs a topology on a cluster: actors, commits, restore, ownership and configuration.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.

mod actor;
mod application;
mod backoff;
mod blocking;
mod checkpoint;
mod cluster;
mod config;
mod coordinator;
mod globals;
mod instance;
mod layout;
mod offsets;
mod ownership;
mod progress;
mod query;
mod restore;
mod round;
mod takeover;
mod topics;
mod writer;

pub use application::Application;
pub use cluster::memory::{Fault, MemoryCluster};
pub use config::{Config, ConfigBuilder, Guarantee};
pub use instance::Stats;
pub use progress::RestoreProgress;
