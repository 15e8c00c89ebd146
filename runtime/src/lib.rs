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
mod copies;
mod crew;
mod globals;
mod group;
mod instance;
mod layout;
mod metadata;
mod offsets;
pub mod placement;
mod progress;
mod query;
mod restore;
mod round;
mod standby;
mod state;
mod takeover;
mod topics;
mod writer;

pub use application::Application;
pub use cluster::memory::{Fault, MemoryCluster};
pub use config::{Config, ConfigBuilder, Guarantee};
pub use instance::Stats;
pub use metadata::{InstanceMetadata, Metadata};
pub use progress::RestoreProgress;
pub use state::State;
