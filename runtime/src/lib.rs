//! Runs a topology on a cluster: actors, commits, restore, ownership and configuration.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.
//!
//! The folders are layers. Each imports only those that this list has before it, which
//! `scripts/layers` checks:
//!
//! | Folder | Its job |
//! |---|---|
//! | `base` | Threads, the clock, the state directory, and the signals to stop |
//! | `observe` | The counters and states that users watch |
//! | `cluster` | The traits through which everything else reaches Kafka |
//! | `config` | Settings, from code or from a `.properties` file |
//! | `clients` | Those traits' implementations: the batch path, librdkafka, and the in-memory cluster |
//! | `topics` | Planning, creating and checking the application's topics |
//! | `state` | Stores and their files: restores, checkpoints and lags |
//! | `group` | Membership of the consumer group, and which instance runs which task |
//! | `commit` | Sending output, and committing it with changelogs and offsets |
//! | `tasks` | An actor for each active task, the standbys, and their restart after a fault |
//! | `query` | Reading stores from outside their tasks |
//! | `admin` | What the command-line tool asks of a cluster |
//! | `savepoint` | Copying an application's offsets and state to files, and back |
//! | `app` | Starting, supervising and closing an instance, and its public handles |
//! | `http` | Routed queries, health and the status page |
//! | `sim` | The deterministic simulation |

pub mod admin;
mod app;
mod base;
mod clients;
mod cluster;
mod commit;
mod config;
mod group;
#[cfg(feature = "axum")]
mod http;
mod observe;
mod query;
pub mod savepoint;
#[cfg(feature = "harness")]
pub mod sim;
mod state;
mod tasks;
mod topics;

pub use app::application::Application;
pub use app::handle::Handle;
pub use app::shadow::Shadow;
pub use clients::memory::{Fault, MemoryCluster};
pub use config::{Config, ConfigBuilder, Guarantee};
pub use group::metadata::{InstanceMetadata, Metadata};
pub use group::placement;
#[cfg(feature = "axum")]
pub use http::Routes;
pub use millbeck_auth::OAuthToken;
pub use observe::{RestoreProgress, State, Stats};
pub use query::{Answer, Position, Query, Queryable};
pub use topics::adoption::Adoption;
