//! Blocking offset requests: where partitions begin and end, and what the group has committed.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use millbeck_core::TopicPartition;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{Offset, TopicPartitionList};

use super::KafkaConsumer;
use crate::cluster::CommittedOffset;

pub(super) fn partition_list<'a>(
    offsets: impl IntoIterator<Item = (&'a TopicPartition, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (at, offset) in offsets {
        list.add_partition(&at.topic, at.partition.cast_signed()).set_offset(offset)?;
    }
    Ok(list)
}

/// Asks the partition's leader for its first offset, its end, or the offset of a timestamp.
pub(super) fn list_offset(
    client: &KafkaConsumer,
    at: &TopicPartition,
    wanted: Offset,
    timeout: Duration,
) -> KafkaResult<Option<Offset>> {
    let found = client.offsets_for_times(partition_list([(at, wanted)])?, timeout)?;
    found.elements().first().map(|it| it.error().map(|()| it.offset())).transpose()
}

/// A partition's range of offsets. This avoids `fetch_watermarks`, which can lose the error of one of its
/// two requests and then report the log as empty (see `rd_kafka_query_wmark_offsets_resp_cb`).
pub(super) fn extent(
    client: &KafkaConsumer,
    at: &TopicPartition,
    timeout: Duration,
) -> KafkaResult<Range<i64>> {
    let began = Instant::now();
    // Refresh the metadata first: a deposed leader that does not know it yet would return a stale end.
    client.fetch_metadata(Some(&at.topic), timeout)?;
    let ask = |edge| {
        let left = timeout.saturating_sub(began.elapsed());
        match list_offset(client, at, edge, left)? {
            Some(Offset::Offset(offset)) => Ok(offset),
            _ => Err(KafkaError::MetadataFetch(Code::OffsetNotAvailable)),
        }
    };
    Ok(ask(Offset::Beginning)?..ask(Offset::End)?)
}

/// Applies `read` to each partition's entry in `answer`, in the order of `partitions`.
fn in_order<T>(
    answer: &TopicPartitionList,
    partitions: &[TopicPartition],
    read: impl Fn(&TopicPartitionListElem<'_>) -> KafkaResult<T>,
) -> KafkaResult<Vec<T>> {
    // Build an index, because `find_partition` would scan the whole list for each partition.
    let entries = answer.elements();
    let by_place: HashMap<_, _> =
        entries.iter().map(|it| ((it.topic(), it.partition()), it)).collect();
    let of_partition = |at: &TopicPartition| {
        let entry = by_place.get(&(&*at.topic, at.partition.cast_signed()));
        let entry = entry.ok_or(KafkaError::OffsetFetch(Code::UnknownPartition))?;
        entry.error().and_then(|()| read(entry))
    };
    partitions.iter().map(of_partition).collect()
}

pub(super) fn ends(
    client: &KafkaConsumer,
    partitions: &[TopicPartition],
    timeout: Duration,
) -> KafkaResult<Vec<i64>> {
    let wanted = partition_list(partitions.iter().map(|at| (at, Offset::End)))?;
    in_order(&client.offsets_for_times(wanted, timeout)?, partitions, |entry| {
        match entry.offset() {
            Offset::Offset(end) => Ok(end),
            _ => Err(KafkaError::MetadataFetch(Code::OffsetNotAvailable)),
        }
    })
}

pub(super) fn committed(
    client: &KafkaConsumer,
    partitions: &[TopicPartition],
    timeout: Duration,
) -> KafkaResult<Vec<Option<CommittedOffset>>> {
    let wanted = partition_list(partitions.iter().map(|at| (at, Offset::Invalid)))?;
    in_order(&client.committed_offsets(wanted, timeout)?, partitions, |entry| {
        let Offset::Offset(offset) = entry.offset() else { return Ok(None) };
        // rdkafka panics on metadata that is not UTF-8 (see `TopicPartitionListElem::metadata`). Millbeck
        // never writes that, so treat it as empty.
        let metadata = millbeck_core::catch_panic(|| Ok(entry.metadata().to_owned()));
        Ok(Some(CommittedOffset {
            offset,
            leader_epoch: None,
            metadata: metadata.unwrap_or_default(),
        }))
    })
}
