//! Tells from the broker's offsets alone when a side has finished its work, so that no query needs a meter.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use crate::data::{Broker, PARTITIONS, TIMEOUT};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A moment at which the side had committed everything that it could read.
struct Rest<Sample> {
    since: Instant,
    /// The ends of the topics that the side writes.
    ends: Vec<i64>,
    sample: Sample,
}

/// Watches one application, whose id is also the name of its group and of its output.
pub struct Watch<Sample> {
    id: String,
    input: TopicPartitionList,
    /// For this consumer a partition ends where its first open transaction begins.
    stable: BaseConsumer,
    /// This one sees open transactions too, and does not wait for offsets that are pending in one.
    latest: BaseConsumer,
    /// The partitions of the repartition topics, once the side has created them.
    repartitions: Option<TopicPartitionList>,
    /// The ends of the input that the side has been given.
    given: Vec<i64>,
    rest: Option<Rest<Sample>>,
}

impl<Sample: Copy> Watch<Sample> {
    pub fn new(broker: &Broker, id: &str, input: &str) -> Result<Self> {
        let consumer = |isolation| {
            let mut config = broker.config.clone();
            config.set("group.id", id).set("enable.auto.commit", "false");
            config.set("isolation.level", isolation).set("retry.backoff.ms", "2").create()
        };
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_range(input, 0, PARTITIONS - 1);
        Ok(Self {
            id: id.into(),
            input: partitions,
            stable: consumer("read_committed")?,
            latest: consumer("read_uncommitted")?,
            repartitions: None,
            given: Vec::new(),
            rest: None,
        })
    }

    /// From now on the side has to read all that the input holds. Call this before the input's transaction is
    /// committed, since the marker takes an offset that not every side commits.
    pub fn expect_all_input(&mut self) -> Result<()> {
        self.given = ends(&self.latest, &self.input)?;
        self.rest = None;
        Ok(())
    }

    /// Waits until the side has committed everything, and has then written nothing for `quiet`. Returns what `sample`
    /// gave when that rest began. An error from `sample` ends the wait.
    pub fn await_rest(
        &mut self,
        quiet: Duration,
        mut sample: impl FnMut() -> Result<Sample>,
    ) -> Result<Sample> {
        loop {
            let (ends, sample) = (self.ends_if_caught_up()?, sample()?);
            if ends.as_ref() != self.rest.as_ref().map(|rest| &rest.ends) {
                self.rest = ends.map(|ends| Rest { since: Instant::now(), ends, sample });
            }
            match &self.rest {
                Some(rest) if rest.since.elapsed() >= quiet => return Ok(rest.sample),
                _ => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }

    /// Offsets are read before ends, so that whatever the committed records caused is within those ends.
    fn ends_if_caught_up(&mut self) -> Result<Option<Vec<i64>>> {
        if self.committed(&self.input)?.iter().zip(&self.given).any(|(at, end)| at < end) {
            return Ok(None);
        }
        let mut written = self.repartitions()?;
        let committed = self.committed(&written)?;
        written.add_partition_range(&self.id, 0, PARTITIONS - 1);
        let (stable, latest) = (ends(&self.stable, &written)?, ends(&self.latest, &written)?);
        // With no transaction open, a partition's last offset is a marker.
        let is_all_read = committed.iter().zip(&latest).all(|(&at, &end)| at >= end - 1);
        Ok((stable == latest && is_all_read).then_some(latest))
    }

    fn committed(&self, partitions: &TopicPartitionList) -> Result<Vec<i64>> {
        if partitions.count() == 0 {
            return Ok(Vec::new());
        }
        offsets(&self.latest.committed_offsets(partitions.clone(), TIMEOUT)?)
    }

    fn repartitions(&mut self) -> Result<TopicPartitionList> {
        if let Some(known) = &self.repartitions {
            return Ok(known.clone());
        }
        let (mut partitions, prefix) = (TopicPartitionList::new(), format!("{}-", self.id));
        for topic in self.latest.fetch_metadata(None, TIMEOUT)?.topics() {
            if topic.name().starts_with(&prefix) && topic.name().ends_with("-repartition") {
                partitions.add_partition_range(
                    topic.name(),
                    0,
                    topic.partitions().len() as i32 - 1,
                );
            }
        }
        Ok(self.repartitions.insert(partitions).clone())
    }
}

fn ends(consumer: &BaseConsumer, partitions: &TopicPartitionList) -> Result<Vec<i64>> {
    let mut partitions = partitions.clone();
    partitions.set_all_offsets(Offset::End)?;
    offsets(&consumer.offsets_for_times(partitions, TIMEOUT)?)
}

/// A partition that has no offset is at 0.
fn offsets(partitions: &TopicPartitionList) -> Result<Vec<i64>> {
    let offsets = partitions.elements().into_iter().map(|it| {
        it.error()?;
        Ok(it.offset().to_raw().context("an offset is out of range")?.max(0))
    });
    offsets.collect()
}
