//! The Processor API, on the test driver.

mod errors;
mod processors;
mod serdes;
mod stores;
mod time;
#[path = "../support/topologies.rs"]
#[allow(dead_code, reason = "shared with the other test programs")]
mod topologies;
mod wiring;
