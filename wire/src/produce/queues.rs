//! All of a producer's queues, one for each partition that it has written, and the encoding of records into them.

use std::collections::BTreeMap;
use std::sync::Arc;

use millbeck_core::{Batch, TopicPartition};

use super::ProduceSettings;
use super::queue::Queue;
use super::spares::Spares;
use crate::cluster::{Cluster, Routing};
use crate::error::Result;
use crate::records::{Compressor, Stamp};

/// `add` returns after so many bytes, so that they can be sent while the rest is encoded.
const STRETCH_BYTES: usize = 1 << 20;

pub(super) struct Queues {
    /// In the order in which they were first written. A queue keeps its index.
    pub all: Vec<Queue>,
    pub compressor: Compressor,
    pub spares: Spares,
    /// For each topic, the index in `all` of each partition's queue.
    indices: BTreeMap<Arc<str>, Vec<Option<u32>>>,
    batch_bytes: usize,
    stretch_bytes: usize,
}

impl Queues {
    pub fn new(settings: &ProduceSettings) -> Self {
        Self {
            all: Vec::new(),
            compressor: Compressor::new(settings.compression),
            spares: Spares::new(settings.allowance / 4),
            indices: BTreeMap::new(),
            batch_bytes: settings.batch_bytes,
            stretch_bytes: STRETCH_BYTES.min(settings.allowance / 2),
        }
    }

    pub fn memory(&self) -> usize {
        self.all.iter().map(Queue::memory).sum::<usize>() + self.spares.memory()
    }

    /// Makes every open batch go out as soon as it can.
    pub fn make_due(&mut self) {
        self.all.iter_mut().for_each(|queue| queue.is_due = queue.open.count() > 0);
    }

    /// Encodes a stretch of `records` from the index `first` on, and returns the index after it. `stamp` is for the
    /// first batch of a new queue.
    pub fn add(
        &mut self,
        (cluster, stamp): (&Cluster, Stamp),
        (topic, records, track): (&Arc<str>, &Batch<u32>, bool),
        first: usize,
    ) -> Result<usize> {
        let indices = self.indices.entry(topic.clone()).or_default();
        let (mut next, mut allocated) = (first, 0);
        while let Some((record, &partition)) = records.get(next) {
            let index = match indices.get(partition as usize) {
                Some(&Some(index)) => index as usize,
                _ => {
                    indices.resize(indices.len().max(partition as usize + 1), None);
                    indices[partition as usize] = Some(self.all.len() as u32);
                    let routing =
                        Routing::new(cluster, TopicPartition::new(topic.clone(), partition));
                    self.all.push(Queue::new(routing, stamp, self.batch_bytes));
                    self.all.len() - 1
                }
            };
            let queue = &mut self.all[index];
            let capacity = queue.open.capacity();
            queue.open.reuse(|bytes| self.spares.take(bytes));
            if !queue.open.push(&record, queue.batch_bytes) {
                queue.seal(&mut self.compressor)?;
                continue;
            }
            queue.is_tracked |= track;
            next += 1;
            allocated += queue.open.capacity() - capacity;
            if allocated > self.stretch_bytes {
                break;
            }
        }
        Ok(next)
    }
}
