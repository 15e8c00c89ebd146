//! What a dry run over a savepoint's records finds out. Whatever would be refused when they are written is refused here.

use std::collections::BTreeMap;

use millbeck_core::{Error, ErrorKind, RawRecord};

use super::counts::Counts;
use super::routes::Routes;
use crate::cluster::Result;
use crate::config::Config;
use crate::savepoint::manifest::Manifest;
use crate::savepoint::parts::Origin;

/// Topics go by their indices in the manifest.
pub(super) struct Census {
    /// For each topic, the number of records that each new partition gets.
    pub records: Vec<Vec<i64>>,
    /// For each old partition of a rescaled store of windows or sessions, the latest start or end that it has.
    pub latest_slots: BTreeMap<(usize, u32), i64>,
}

impl Census {
    pub fn new(manifest: &Manifest, counts: &Counts) -> Self {
        let topics = 0..manifest.topics.len();
        let records = topics.map(|it| vec![0; counts.of_topic(it) as usize]).collect();
        Self { records, latest_slots: BTreeMap::new() }
    }

    pub fn add(
        &mut self,
        (manifest, routes, config): (&Manifest, &Routes, &Config),
        origin: Origin,
        record: &RawRecord<'_>,
    ) -> Result<()> {
        if record.wire_size() > config.task.max_record_bytes {
            let message = format!("a record of {} bytes is too large to write", record.wire_size());
            return Err(Error::new(ErrorKind::Config, message)
                .on_topic(&manifest.topics[origin.topic].name)
                .advise("Raise max.request.size, as the application has"));
        }
        self.records[origin.topic][routes.partition(origin, record)? as usize] += 1;
        if let Some(time) = routes.slot_time(origin, record) {
            let latest = self.latest_slots.entry((origin.topic, origin.partition)).or_insert(time);
            *latest = time.max(*latest);
        }
        Ok(())
    }
}
