//! Copies the committed records of the changelogs and the repartition topics into a savepoint's parts.
//!
//! The *cut* is the moment that the savepoint holds. A repartition record is *under way* if it has been committed
//! by then and has not been processed.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::TryStreamExt;
use millbeck_core::{Error, ErrorKind, LogPosition, TopicPartition};
use tokio::time::Instant;

use super::survey::lost;
use crate::clients::retry::persist;
use crate::cluster::{Purpose, Result};
use crate::savepoint::Progress;
use crate::savepoint::client::{Client, Reader};
use crate::savepoint::manifest::{Manifest, Part, Role};
use crate::savepoint::parts::{Origin, PartWriter};

/// How far one partition has been copied.
struct Cursor {
    at: TopicPartition,
    /// The topic's index in the manifest.
    topic: usize,
    role: Role,
    /// The partition's first offset when the copy began.
    start: i64,
    /// The offset from which the copy has every record up to `position`.
    whole_from: i64,
    position: LogPosition,
}

impl Cursor {
    /// Passes over the records before a repartition partition's `committed` offset. Fails unless the copy can still
    /// have all from there on.
    fn pass_processed(&mut self, committed: i64) -> Result<()> {
        let error = if committed < self.start {
            lost("has lost unread records")
        } else if committed < self.whole_from {
            // The offset of a database sink goes back with its database.
            let message = "an offset has gone back since an earlier attempt at the savepoint";
            Error::new(ErrorKind::Unavailable, message).advise("Create it again")
        } else {
            if committed > self.position.offset {
                (self.whole_from, self.position) = (committed, committed.into());
            }
            return Ok(());
        };
        Err(error.on_partition(&self.at).at_offset(committed))
    }
}

/// Its methods take and give lists of offsets in the order of [`partitions`](Self::partitions).
pub(super) struct Copier<'a> {
    client: &'a Client,
    reader: Reader,
    cursors: Vec<Cursor>,
    parts: PartWriter,
    progress: Progress<'a>,
    /// The number of offsets that have been passed.
    done: usize,
}

impl<'a> Copier<'a> {
    pub async fn new(
        client: &'a Client,
        manifest: &Manifest,
        parts: PartWriter,
        progress: Progress<'a>,
    ) -> Result<Self> {
        let mut cursors = Vec::new();
        for (index, topic) in manifest.topics.iter().enumerate().filter(|it| it.1.has_records()) {
            for at in topic.each_partition() {
                let start = persist(&client.config, || client.cluster.extent(&at)).await?.start;
                cursors.push(Cursor {
                    at,
                    topic: index,
                    role: topic.role,
                    start,
                    whole_from: start,
                    position: start.into(),
                });
            }
        }
        let reader = client.reader(Purpose::Restore).await?;
        Ok(Self { client, reader, cursors, parts, progress, done: 0 })
    }

    pub fn partitions(&self) -> Vec<TopicPartition> {
        self.cursors.iter().map(|cursor| cursor.at.clone()).collect()
    }

    /// The offset up to which each partition has been copied.
    pub fn ends(&self) -> BTreeMap<TopicPartition, i64> {
        self.cursors.iter().map(|cursor| (cursor.at.clone(), cursor.position.offset)).collect()
    }

    pub async fn high_watermarks(&self) -> Result<Vec<i64>> {
        match self.cursors.is_empty() {
            true => Ok(Vec::new()),
            false => self.client.cluster.ends(self.partitions()).await,
        }
    }

    pub async fn stable_ends(&self) -> Result<Vec<i64>> {
        match self.cursors.is_empty() {
            true => Ok(Vec::new()),
            false => self.client.cluster.stable_ends(self.partitions()).await,
        }
    }

    /// Copies the changelogs to their ends, again and again until a pass is `short`.
    pub async fn catch_up(&mut self, short: Duration, most_passes: usize) -> Result<()> {
        for _ in 0..most_passes {
            let began = Instant::now();
            self.copy(Role::Changelog, &self.stable_ends().await?).await?;
            if began.elapsed() <= short {
                break;
            }
        }
        Ok(())
    }

    /// Copies the repartition records from the manifest's offsets up to `ends`.
    pub async fn copy_under_way(&mut self, manifest: &Manifest, ends: &[i64]) -> Result<()> {
        for cursor in &mut self.cursors {
            let committed = manifest.topics[cursor.topic].offset(cursor.at.partition);
            committed.map_or(Ok(()), |it| cursor.pass_processed(it.offset))?;
        }
        self.copy(Role::Repartition, ends).await
    }

    /// Copies the partitions that have this role up to `ends`. After a transient error, it can be called again.
    pub async fn copy(&mut self, role: Role, ends: &[i64]) -> Result<()> {
        loop {
            let error = match self.try_copy(role, ends).await {
                Err(error) if error.kind() != ErrorKind::Storage => error,
                outcome => return outcome,
            };
            if !self.pass_deleted(role).await? {
                return Err(error);
            }
        }
    }

    async fn try_copy(&mut self, role: Role, ends: &[i64]) -> Result<()> {
        let mut behind = Vec::from_iter(self.cursors.iter_mut().zip(ends.iter().copied()));
        behind.retain(|(cursor, _)| cursor.role == role);
        // A lower end is from a leader that has been deposed, or of a log that has been cut short.
        if let Some((cursor, end)) = behind.iter().find(|(it, end)| it.position.offset > *end) {
            let error = Error::new(ErrorKind::Unavailable, "a partition's end has gone back");
            return Err(error.on_partition(&cursor.at).at_offset(*end));
        }
        behind.retain(|(cursor, end)| cursor.position.offset < *end);
        let left = behind.iter().map(|(cursor, end)| (end - cursor.position.offset) as usize);
        let total = self.done + left.sum::<usize>();
        let stretches = behind.iter().map(|(it, end)| (it.at.clone(), it.position, *end));
        let mut batches = self.reader.read(stretches.collect());
        while let Some((index, batch)) = batches.try_next().await? {
            let (cursor, end) = &mut behind[index];
            let wanted =
                cursor.position.offset..batch.next_offset.clamp(cursor.position.offset, *end);
            for (record, &offset) in batch.records.iter().filter(|it| wanted.contains(it.1)) {
                let origin = Origin { topic: cursor.topic, partition: cursor.at.partition, offset };
                self.parts.push(origin, &record);
            }
            cursor.position = LogPosition { offset: wanted.end, leader_epoch: batch.leader_epoch };
            self.done += (wanted.end - wanted.start) as usize;
            (self.progress)(self.done, total);
            if self.parts.is_full() {
                self.parts.write().await?;
            }
        }
        Ok(())
    }

    /// Moves past the records that the tasks have deleted meanwhile, and tells whether there were any. In a
    /// changelog those are expired windows. In a repartition topic they were still under way at the cut, so
    /// that fails, and another cut is needed.
    async fn pass_deleted(&mut self, role: Role) -> Result<bool> {
        let mut has_moved = false;
        for cursor in self.cursors.iter_mut().filter(|it| it.role == role) {
            let start = self.client.cluster.extent(&cursor.at).await?.start;
            if start <= cursor.position.offset {
                continue;
            }
            if role == Role::Repartition {
                let message = "repartition records were deleted before they were copied";
                return Err(Error::new(ErrorKind::Unavailable, message)
                    .on_partition(&cursor.at)
                    .at_offset(cursor.position.offset)
                    .advise("Try again once the application has less of a backlog"));
            }
            (cursor.position, has_moved) = (start.into(), true);
        }
        Ok(has_moved)
    }

    pub async fn finish(self) -> Result<Vec<Part>> {
        self.parts.finish().await
    }
}

#[test]
fn a_later_cut_cannot_go_back_to_records_that_an_earlier_one_has_passed_over() {
    let (at, role) = (TopicPartition::new("results", 0), Role::Repartition);
    let mut cursor = Cursor { at, topic: 0, role, start: 10, whole_from: 10, position: 10.into() };
    cursor.pass_processed(50).unwrap();
    assert_eq!(std::mem::replace(&mut cursor.position, 80.into()).offset, 50);
    let outcomes = [60, 50, 49, 9].map(|it| cursor.pass_processed(it).err().map(|it| it.kind()));
    assert_eq!(outcomes, [None, None, Some(ErrorKind::Unavailable), Some(ErrorKind::Topic)]);
    assert_eq!(cursor.position.offset, 80);
}
