//! Whole applications, on the in-memory cluster and on a real broker. Run them with `scripts/test`.

/// Runs each `async fn(Bed)` on both clusters. An attribute applies to the run in memory.
macro_rules! on_both_clusters {
    ($($(#[$attribute:meta])* $case:ident),* $(,)?) => {
        mod memory {
            $(
                #[tokio::test]
                $(#[$attribute])*
                async fn $case() { super::$case(crate::bed::Bed::memory()).await }
            )*
        }
        mod kafka {
            $(
                #[tokio::test]
                #[ignore = "needs Kafka"]
                async fn $case() { super::$case(crate::bed::Bed::kafka()).await }
            )*
        }
    };
}

mod adoption;
#[cfg(all(feature = "avro", feature = "protobuf"))]
mod apicurio;
mod bad_input;
mod batch_path;
mod bed;
mod brokers;
mod calls;
mod changelogs;
mod changing;
mod cli;
mod conformance;
mod crashes;
mod databases;
mod defaults;
mod dsl;
mod event_time;
#[path = "../support/every_store.rs"]
mod every_store;
mod faults;
mod fencing;
mod fleet;
mod hazards;
mod instances;
mod java_settings;
mod kafka;
mod kinds;
mod limits;
mod losses;
#[cfg(all(feature = "aws-iam", feature = "kerberos"))]
mod managed;
mod operators;
mod orders;
mod partitioning;
mod prefetch;
#[cfg(target_os = "linux")]
mod priority;
mod process;
mod processing;
mod queries;
mod read_only;
#[cfg(all(feature = "avro", feature = "protobuf"))]
mod registry;
mod relay;
mod savepoints;
mod security;
mod shadow;
mod state;
mod status_page;
mod tampered;
mod time;
mod topics;
#[path = "../support/topologies.rs"]
#[allow(dead_code, reason = "shared with the other test programs")]
mod topologies;
mod truncation;
mod tutorial;
mod vectors;
