//! The Processor API and the DSL, on the test driver.

mod asynchronous;
mod changes;
mod compiler;
mod databases;
mod dead_letters;
mod dsl;
mod ergonomics;
mod errors;
mod java_stores;
mod keys;
#[path = "../support/ledger.rs"]
#[allow(dead_code, reason = "shared with the other test programs")]
mod ledger;
mod migrations;
mod operators;
mod processors;
mod serdes;
mod skips;
mod slices;
mod store_kinds;
mod stores;
mod time;
#[path = "../support/topologies.rs"]
#[allow(dead_code, reason = "shared with the other test programs")]
mod topologies;
#[cfg(feature = "opentelemetry")]
mod traces;
mod wiring;
