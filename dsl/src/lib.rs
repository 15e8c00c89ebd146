//! Millbeck's DSL of streams and tables. Start at [`StreamsBuilder`].
//!
//! A topology is made in three steps:
//!
//! - Each call on a [`Stream`] or a [`Table`] adds an operator to a logical graph (`graph`).
//! - [`StreamsBuilder::build`] rewrites the graph to save topics and stores (`optimizer`).
//! - Each operator is then *lowered*: it adds its processors and stores to the topology
//!   (`graph::lowering`). These are ordinary processors, such as a user could have written.
//!
//! Applications depend on `millbeck`, which re-exports the stable part of this crate.
//!
//! The modules are layers. Each imports only those that this list has before it, which `scripts/layers`
//! checks:
//!
//! | Module | Its job |
//! |---|---|
//! | `data` | Keys and values, and what the compiler knows of their serdes |
//! | `row` | A change to a table's row, and a lookup of one |
//! | `wire` | The formats of internal topics and stores |
//! | `step` | Building blocks for the DSL's processors |
//! | `materialized` | The options of an operator's store |
//! | `graph` | The logical graph, which of its tables need stores, and its lowering |
//! | `optimizer` | The passes that rewrite the graph |
//! | `stream` | Streams, and the operators that keep no state |
//! | `process` | The operators that run a user's own processor |
//! | `asynchronous` | The operators whose closures can `.await` |
//! | `database` | The operator that writes a stream to a database |
//! | `deduplicate` | The operators that drop repeated records |
//! | `table` | Tables and their operators, and turning a stream into a table |
//! | `aggregate` | Grouped streams and their aggregates, with or without windows |
//! | `join` | The joins of a stream to a stream, a table or a global table, and `followed_by` |
//! | `builder` | `StreamsBuilder`, where a topology starts and is built |

mod aggregate;
mod asynchronous;
mod builder;
mod data;
mod database;
mod deduplicate;
mod graph;
mod join;
mod materialized;
mod optimizer;
mod process;
mod row;
mod step;
mod stream;
mod table;
mod wire;

#[cfg(feature = "calendar")]
pub use aggregate::CalendarWindows;
pub use aggregate::{
    AlignedWindows, Cogrouped, CustomWindows, FixedWindows, Grouped, PanedWindows, SessionWindows,
    SlidingWindows, TimeWindows, WindowKind, WindowRule, WindowedCogrouped, WindowedStream,
};
pub use builder::StreamsBuilder;
pub use data::{Data, HasKeySerde, HasSerde, HasValueSerde, Known, Unknown};
pub use join::{GlobalTable, JoinWindows, Joined};
pub use materialized::{Materialized, WithValueSerde};
pub use process::FixedKey;
pub use stream::{Split, Stream};
pub use table::{Buffer, GroupedTable, Score, Table};
#[cfg(feature = "harness")]
pub use wire::fuzz::fuzz_formats;
pub use wire::{List, SessionWindowed, TimeWindowed};
