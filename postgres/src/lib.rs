//! Millbeck's sink for PostgreSQL: a `Database` that appends, upserts and deletes the rows of one table.
//!
//! Applications depend on `millbeck` with its feature `postgres`, which re-exports this crate.
//!
//! The modules are layers. Each imports only those that this list has before it, which `scripts/layers`
//! checks:
//!
//! | Module | Its job |
//! |---|---|
//! | `errors` | Telling a refusal from an outage, and keeping rows' contents out of errors |
//! | `names` | Checking and quoting identifiers |
//! | `column` | Taking a value from a record, and encoding it as a statement's parameter |
//! | `server` | Where the server is, and how to connect to it |
//! | `positions` | The table of positions, and the lock on each |
//! | `table` | The user's description of a table, and its statements |
//! | `connection` | Writing a batch in one transaction |

mod column;
mod connection;
mod errors;
mod names;
mod positions;
mod server;
mod table;

pub use connection::PostgresConnection;
pub use server::Postgres;
pub use table::PostgresTable;
