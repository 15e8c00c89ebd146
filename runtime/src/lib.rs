//! Runs a topology on a cluster: actors, commits, restore, ownership and configuration.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.

mod actor;
mod application;
mod blocking;
mod checkpoint;
mod cluster;
mod config;
mod coordinator;
mod instance;
mod layout;
mod offsets;
mod ownership;
mod query;
mod round;
mod takeover;
mod topics;
mod writer;

pub use application::Application;
pub use cluster::memory::{Fault, MemoryCluster};
pub use config::{Config, ConfigBuilder, Guarantee};
pub use instance::Stats;
