use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Mutex;

use anyhow::Result;
use millbeck_stores::{Backend, KeyRange, Update};

#[derive(Default)]
pub struct Contents {
    pub rows: BTreeMap<Vec<u8>, Vec<u8>>,
    pub gets: usize,
    bookmark: Option<String>,
}

/// It outlives a crash of the store, as a database would.
#[derive(Default)]
pub struct MapBackend(pub Mutex<Contents>);

impl Backend for MapBackend {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut contents = self.0.lock().unwrap();
        contents.gets += 1;
        Ok(contents.rows.get(key).cloned())
    }

    fn scan(
        &self,
        range: &KeyRange,
        backwards: bool,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let contents = self.0.lock().unwrap();
        let rows = contents.rows.range::<[u8], _>(range.bounds());
        let rows = rows.map(|(key, value)| (key.clone(), value.clone()));
        Ok(if backwards { rows.rev().take(limit).collect() } else { rows.take(limit).collect() })
    }

    fn save(&self, update: &Update<'_>) -> Result<()> {
        let mut contents = self.0.lock().unwrap();
        if let Some(range) = update.cleared() {
            contents
                .rows
                .retain(|key, _| !RangeBounds::<[u8]>::contains(&range.bounds(), &key[..]));
        }
        assert!(update.writes().is_sorted_by(|a, b| a.0 < b.0));
        for (key, value) in update.writes() {
            match value {
                Some(value) => contents.rows.insert(key.into(), value.into()),
                None => contents.rows.remove(key),
            };
        }
        contents.bookmark = Some(update.bookmark().into());
        Ok(())
    }

    fn bookmark(&self) -> Result<Option<String>> {
        Ok(self.0.lock().unwrap().bookmark.clone())
    }
}
