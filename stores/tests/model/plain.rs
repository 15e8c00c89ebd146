//! What each kind of store means. The model forgets nothing, and hides what has expired when it is read.

use std::collections::BTreeMap;

use millbeck_core::Timestamp;
use millbeck_stores::{Placement, RawVersion};

pub type Bytes = Vec<u8>;

/// A key, a time, and a session's start or a duplicate's number. A plain key has zeros.
pub type Row = (Bytes, i64, i64);

#[derive(Clone, Default)]
pub struct Model {
    /// With the time of each write.
    pub rows: BTreeMap<Row, (Bytes, i64)>,
    pub versions: BTreeMap<Bytes, BTreeMap<i64, Option<Bytes>>>,
    /// The latest time written.
    pub observed: Option<i64>,
    pub duplicates: i64,
    pub clock: i64,
}

impl Model {
    pub fn put(&mut self, row: Row, value: Option<Bytes>) {
        self.observed = self.observed.max(Some(row.1));
        match value {
            Some(value) => self.rows.insert(row, (value, self.clock)),
            None => self.rows.remove(&row),
        };
    }

    pub fn visible(&self, retention: Option<i64>, ttl: Option<i64>) -> Vec<(Row, Bytes)> {
        let live = self.rows.iter().filter(|((_, time, _), (_, written))| {
            retention.is_none_or(|retention| time + retention > self.observed.unwrap())
                && ttl.is_none_or(|ttl| written + ttl > self.clock)
        });
        live.map(|(row, (value, _))| (row.clone(), value.clone())).collect()
    }

    fn is_history(&self, time: i64, retention: i64) -> bool {
        self.observed.is_none_or(|observed| time >= observed - retention)
    }

    pub fn put_version(
        &mut self,
        key: Bytes,
        value: Option<Bytes>,
        time: i64,
        retention: i64,
    ) -> Placement {
        if !self.is_history(time, retention) {
            return Placement::Expired;
        }
        self.observed = self.observed.max(Some(time));
        let versions = self.versions.entry(key).or_default();
        versions.insert(time, value);
        let next = versions.range(time + 1..).next();
        next.map_or(Placement::Latest, |(&next, _)| Placement::Until(Timestamp::from_millis(next)))
    }

    pub fn version_at(&self, key: &[u8], time: i64, retention: i64) -> Option<RawVersion> {
        let versions = self.versions.get(key)?;
        let (&from, value) = versions.range(..=time).next_back()?;
        let valid_to = versions.range(from + 1..).next().map(|(&to, _)| Timestamp::from_millis(to));
        let (value, valid_from) = (value.as_deref()?.into(), Timestamp::from_millis(from));
        let found = valid_to.is_none() || self.is_history(time, retention);
        found.then_some(RawVersion { value, valid_from, valid_to })
    }
}
