//! The names of schemas, tables and columns, as they go into SQL.

use anyhow::{Result, ensure};

/// PostgreSQL silently cuts a longer name, which could then be that of something else.
const MAX_NAME_BYTES: usize = 63;

pub(crate) fn check(name: &str) -> Result<()> {
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains('\0'),
        "the name {name:?} must have 1 to {MAX_NAME_BYTES} bytes, none of them zero"
    );
    Ok(())
}

/// A quoted identifier, in which no character has a meaning.
pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A table's quoted name. Without a schema, the server's `search_path` finds the table.
pub(crate) fn qualified(schema: Option<&str>, table: &str) -> String {
    Vec::from_iter(schema.into_iter().chain([table]).map(quoted)).join(".")
}
