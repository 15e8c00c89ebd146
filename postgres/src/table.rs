//! `PostgresTable`, which says how records become the rows of a table, and the SQL that follows from that.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use millbeck_core::Record;
use tokio_postgres::types::ToSql;

use crate::column::Column;
use crate::names::{self, qualified, quoted};
use crate::server::Postgres;

type Predicate<K, V> = Box<dyn Fn(&Record<K, V>) -> bool + Send + Sync>;

/// A table that a database sink writes, and how each record becomes one of its rows. Start with
/// [`Postgres::append_to`] or [`Postgres::upsert_into`].
///
/// The table must exist. Names are quoted, so their case counts, and values are sent as parameters. An error or
/// a panic in a closure stops the application.
#[must_use]
pub struct PostgresTable<K, V> {
    pub(crate) server: Postgres,
    schema: Option<String>,
    name: String,
    upserts: bool,
    pub(crate) columns: Vec<Column<K, V>>,
    pub(crate) deletes: Option<Predicate<K, V>>,
    pub(crate) skips: Option<Predicate<K, V>>,
}

millbeck_core::debug_by_name!(PostgresTable<K, V>);

impl Postgres {
    /// A table that gains one row for each record.
    pub fn append_to<K, V>(&self, table: impl Into<String>) -> PostgresTable<K, V> {
        let (schema, columns, deletes, skips) = Default::default();
        let (server, name) = (self.clone(), table.into());
        PostgresTable { server, schema, name, upserts: false, columns, deletes, skips }
    }

    /// A table in which each record replaces the row with its [`key`](PostgresTable::key), or adds one. The
    /// table needs a primary key or a unique index on exactly the key's columns.
    pub fn upsert_into<K, V>(&self, table: impl Into<String>) -> PostgresTable<K, V> {
        PostgresTable { upserts: true, ..self.append_to(table) }
    }
}

impl<K, V> PostgresTable<K, V> {
    /// The table's schema. Without this, the role's `search_path` finds the table.
    pub fn schema(self, schema: impl Into<String>) -> Self {
        Self { schema: Some(schema.into()), ..self }
    }

    /// Adds a column of the key by which rows are replaced and deleted. Its value may not be null.
    ///
    /// Take it from the record's key: only the records of one key are sure to be written in their order.
    pub fn key<T: ToSql>(
        mut self,
        name: impl Into<String>,
        value: impl Fn(&Record<K, V>) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        self.columns.push(Column::new(name.into(), true, value));
        self
    }

    /// Adds a column. `T` must fit its type, as `i64` fits `bigint`, and `None` is a null. A column that is
    /// not added gets its default in a new row, and keeps its value in one that is replaced.
    pub fn column<T: ToSql>(
        mut self,
        name: impl Into<String>,
        value: impl Fn(&Record<K, V>) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        self.columns.push(Column::new(name.into(), false, value));
        self
    }

    /// Makes the records for which `deletes` is true delete the row with their key, if there is one. Only the
    /// closures of the key's columns see those records.
    pub fn delete_if(
        self,
        deletes: impl Fn(&Record<K, V>) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { deletes: Some(Box::new(deletes)), ..self }
    }

    /// Leaves out the records for which `skips` is true. Unlike a filter upstream, this reaches results that are
    /// committed already, such as one that the table refuses.
    pub fn skip_if(self, skips: impl Fn(&Record<K, V>) -> bool + Send + Sync + 'static) -> Self {
        Self { skips: Some(Box::new(skips)), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.schema.iter().chain([&self.name]).try_for_each(|name| names::check(name))?;
        let mut seen = HashSet::new();
        for Column { name, .. } in &self.columns {
            names::check(name)?;
            ensure!(seen.insert(name), "the column {name:?} is added twice");
        }
        ensure!(!self.columns.is_empty(), "its table has no column");
        let has_key = self.keys().next().is_some();
        ensure!(has_key || !self.upserts, "`upsert_into` needs a `key`");
        ensure!(
            self.upserts || (!has_key && self.deletes.is_none()),
            "`key` and `delete_if` are for `upsert_into`, and not for `append_to`"
        );
        Ok(())
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &Column<K, V>> {
        self.columns.iter().filter(|column| column.is_key)
    }

    pub(crate) fn quoted_name(&self) -> String {
        qualified(self.schema.as_deref(), &self.name)
    }

    /// The statement that adds or replaces a row. Its parameters are all the columns, in their order.
    pub(crate) fn insert_sql(&self) -> String {
        let names = list(self.columns.iter().map(|it| quoted(&it.name)), ", ");
        let values = list((1..=self.columns.len()).map(|number| format!("${number}")), ", ");
        let insert = format!("INSERT INTO {} ({names}) VALUES ({values})", self.quoted_name());
        if !self.upserts {
            return insert;
        }
        let keys = list(self.keys().map(|it| quoted(&it.name)), ", ");
        let others = self.columns.iter().filter(|it| !it.is_key).map(|it| quoted(&it.name));
        match list(others.map(|name| format!("{name} = EXCLUDED.{name}")), ", ") {
            changes if changes.is_empty() => format!("{insert} ON CONFLICT ({keys}) DO NOTHING"),
            changes => format!("{insert} ON CONFLICT ({keys}) DO UPDATE SET {changes}"),
        }
    }

    /// The statement that deletes a row. Its parameters are the key's columns, in their order.
    pub(crate) fn delete_sql(&self) -> String {
        let tests =
            self.keys().zip(1..).map(|(it, number)| format!("{} = ${number}", quoted(&it.name)));
        format!("DELETE FROM {} WHERE {}", self.quoted_name(), list(tests, " AND "))
    }
}

fn list(items: impl Iterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(items).join(separator)
}
