//! The producer's task. It obeys the handle's commands one at a time, and meanwhile sends the partitions' batches
//! to their leaders and notes the outcomes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use millbeck_core::{Batch, LogPosition, TopicPartition};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::coordinator::Identity;
use super::queue::{Queue, REMEMBERED_BATCHES};
use super::queues::Queues;
use super::{Command, Ends, ProduceSettings};
use crate::cluster::{Cluster, Lane, Refresh};
use crate::connection::by_topic;
use crate::error::{Error, ErrorKind, Result};
use crate::lookup::{LATEST, list_offsets};
use crate::settings::{Address, Isolation};

/// For how long a flush waits to learn the leader epochs of the partitions that it reports.
const EPOCH_PATIENCE: Duration = Duration::from_secs(1);

enum Event {
    /// A broker's answer for some batches, each given by its queue's index and its sequence number.
    Produced(Arc<Address>, Vec<(usize, i32)>, Result<ProduceResponse>),
    /// The answer to adding these queues' partitions to the transaction.
    Added(Vec<usize>, Result<()>),
}

pub(super) struct Sender {
    cluster: Arc<Cluster>,
    settings: ProduceSettings,
    identity: Identity,
    queues: Queues,
    requests: FuturesUnordered<BoxFuture<'static, Event>>,
    /// The number of produce requests under way to each broker.
    in_flight: BTreeMap<Arc<Address>, usize>,
    is_adding_partitions: bool,
    /// Whether a transaction may be open.
    has_begun: bool,
    refresh: Refresh,
    /// When the open batches have lingered long enough.
    lingers_until: Option<Instant>,
    /// When `dispatch` must run again, even if nothing happens.
    alarm: Option<Instant>,
}

impl Sender {
    pub fn new(cluster: Arc<Cluster>, settings: ProduceSettings, identity: Identity) -> Self {
        Self {
            queues: Queues::new(&settings),
            cluster,
            settings,
            identity,
            requests: FuturesUnordered::new(),
            in_flight: BTreeMap::new(),
            is_adding_partitions: false,
            has_begun: false,
            refresh: Refresh::default(),
            lingers_until: None,
            alarm: None,
        }
    }

    /// Runs until the handle is dropped or something fails. `failure` is set before any channel closes.
    pub async fn serve(
        &mut self,
        mut commands: mpsc::Receiver<Command>,
        failure: &OnceLock<Error>,
    ) {
        loop {
            let command = tokio::select! {
                biased;
                outcome = self.step() => match outcome {
                    Ok(()) => continue,
                    Err(error) => return drop(failure.set(error)),
                },
                command = commands.recv() => command,
            };
            let failed = |error| drop(failure.set(error));
            let outcome = match command {
                Some(Command::Send { topic, records, track }) => {
                    self.add(&topic, &records, track).await.map_err(failed)
                }
                Some(Command::Flush(reply)) => {
                    self.flush().await.map_err(failed).map(|it| drop(reply.send(it)))
                }
                Some(Command::Commit(offsets, member, reply)) => self
                    .commit(&offsets, &member)
                    .await
                    .map_err(failed)
                    .map(|()| _ = reply.send(())),
                None => return,
            };
            if outcome.is_err() {
                return;
            }
        }
    }

    async fn add(&mut self, topic: &Arc<str>, records: &Batch<u32>, track: bool) -> Result<()> {
        self.has_begun = true;
        let mut next = 0;
        while next < records.len() {
            next = self.queues.add(
                (&self.cluster, self.identity.stamp()),
                (topic, records, track),
                next,
            )?;
            self.lingers_until.get_or_insert_with(|| Instant::now() + self.settings.linger);
            self.dispatch()?;
            while self.queues.memory() > self.settings.allowance {
                self.hurry().await?;
            }
        }
        Ok(())
    }

    /// Sends what is lingering, and waits for one thing to happen.
    async fn hurry(&mut self) -> Result<()> {
        if self.lingers_until.take().is_some() {
            self.queues.make_due();
            self.dispatch()?;
        }
        self.step().await
    }

    async fn deliver_all(&mut self) -> Result<()> {
        while !self.queues.all.iter().all(Queue::is_empty) {
            self.hurry().await?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<Ends> {
        self.deliver_all().await?;
        let tracked = self.queues.all.iter_mut().filter_map(|queue| {
            let end = std::mem::take(&mut queue.is_tracked).then_some(queue.end?)?;
            Some((queue.routing.partition.clone(), end))
        });
        let (partitions, ends): (Vec<_>, Vec<_>) = tracked.unzip();
        // An acknowledgement does not say in which epoch the leader wrote, and the metadata's may be an earlier one.
        // The epoch that the leader has now is that one or a later one, which is what a `LogPosition` needs.
        let ask = || list_offsets(&self.cluster, &partitions, LATEST, Isolation::ReadUncommitted);
        let latest = self.cluster.persist(EPOCH_PATIENCE, ask).await.unwrap_or_default();
        let position = |(index, (partition, offset)): (usize, (&TopicPartition, i64))| match latest
            .get(index)
        {
            Some(latest) if latest.offset < offset => {
                let detail = format!(
                    "the log ends at {}, but records up to {offset} were acknowledged",
                    latest.offset
                );
                Err(Error::new(ErrorKind::Truncated, detail).on(partition))
            }
            latest => Ok((
                partition.clone(),
                LogPosition { offset, leader_epoch: latest.and_then(|it| it.leader_epoch) },
            )),
        };
        partitions.iter().zip(ends).enumerate().map(position).collect()
    }

    async fn commit(
        &mut self,
        offsets: &super::Offsets,
        member: &super::GroupMember,
    ) -> Result<()> {
        self.deliver_all().await?;
        self.has_begun = true;
        self.identity.commit(offsets, member).await?;
        self.has_begun = false;
        let stamp = self.identity.stamp();
        self.queues.all.iter_mut().for_each(|queue| queue.begin_transaction(stamp));
        Ok(())
    }

    pub async fn abort(mut self) {
        self.requests.clear();
        self.refresh = Refresh::default();
        if self.has_begun && self.identity.stamp().is_transactional {
            self.identity.abort().await;
        }
    }

    /// Waits for a response or a timer, deals with it, and sends what that allows. Cancel safe.
    async fn step(&mut self) -> Result<()> {
        let alarm = self.alarm.into_iter().chain(self.lingers_until).min();
        tokio::select! {
            biased;
            Some(event) = self.requests.next() => self.note(event)?,
            outcome = self.refresh.finished() => {
                for queue in self.queues.all.iter_mut().filter(|queue| !queue.is_empty()) {
                    queue.routing.update(&self.cluster, outcome.as_ref().err())?;
                }
            }
            () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {}
        }
        self.dispatch()
    }

    fn note(&mut self, event: Event) -> Result<()> {
        let (address, batches, response) = match event {
            Event::Produced(address, batches, response) => (address, batches, response),
            Event::Added(indices, outcome) => {
                indices
                    .into_iter()
                    .for_each(|index| self.queues.all[index].is_in_transaction = true);
                self.is_adding_partitions = false;
                return outcome;
            }
        };
        self.in_flight.entry(address).and_modify(|requests| *requests -= 1);
        for broker in response.iter().flat_map(|response| &response.node_endpoints) {
            self.cluster.metadata().note_broker(*broker.node_id, &broker.host, broker.port);
        }
        let topics = response.iter().flat_map(|response| &response.responses);
        let answers = BTreeMap::from_iter(topics.flat_map(|topic| {
            topic.partition_responses.iter().map(|it| ((topic.name.as_str(), it.index), it))
        }));
        for (index, sequence) in batches {
            let queue = &mut self.queues.all[index];
            let at = queue.routing.partition.clone();
            let answer =
                answers.get(&(&*at.topic, at.partition.cast_signed())).copied().ok_or_else(|| {
                    let left_out = || Error::unreachable("a response leaves a partition out");
                    response.as_ref().err().cloned().unwrap_or_else(left_out)
                });
            let tools = (&mut self.queues.compressor, &mut self.queues.spares);
            let noted = queue.note_outcome(&self.cluster, sequence, answer, tools);
            noted.map_err(|error| error.on(&at))?;
        }
        Ok(())
    }

    /// Sends every request that can be sent now, and sets the alarm.
    fn dispatch(&mut self) -> Result<()> {
        let now = Instant::now();
        if self.lingers_until.take_if(|until| *until <= now).is_some() {
            self.queues.make_due();
        }
        let (mut ready, mut unrouted, mut unadded) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new(), Vec::new());
        let mut alarm = None::<Instant>;
        let mut wake_at = |time: Instant| alarm = Some(alarm.map_or(time, |alarm| alarm.min(time)));
        for (index, queue) in self.queues.all.iter_mut().enumerate().filter(|it| !it.1.is_empty()) {
            queue.seal_if_due(&mut self.queues.compressor)?;
            match queue.waiting_since().map(|since| since + self.settings.timeout) {
                Some(deadline) if deadline <= now => {
                    return Err(undelivered(queue, self.settings.timeout));
                }
                deadline => deadline.into_iter().for_each(&mut wake_at),
            }
            match &queue.routing.route {
                _ if queue.routing.paused_until > now => wake_at(queue.routing.paused_until),
                None => drop(unrouted.insert(queue.routing.partition.topic.clone())),
                Some(_) if self.identity.adds_partitions() && !queue.is_in_transaction => {
                    unadded.push(index)
                }
                Some(route) if queue.sendable_bytes().is_some() => {
                    ready.entry(route.address.clone()).or_default().push(index);
                }
                Some(_) => {}
            }
        }
        self.alarm = alarm;
        if !unrouted.is_empty() && !self.refresh.is_running() {
            self.refresh.start(&self.cluster, unrouted);
        }
        if !unadded.is_empty() && !self.is_adding_partitions {
            self.add_partitions(unadded);
        }
        ready.into_iter().try_for_each(|(address, indices)| self.produce(&address, indices))
    }

    fn add_partitions(&mut self, indices: Vec<usize>) {
        let partitions =
            indices.iter().map(|&index| self.queues.all[index].routing.partition.clone());
        let (partitions, identity) =
            (Vec::from_iter(BTreeSet::from_iter(partitions)), self.identity.clone());
        self.is_adding_partitions = true;
        self.requests.push(Box::pin(async move {
            Event::Added(indices, identity.add_partitions(&partitions).await)
        }));
    }

    /// Sends the batches of these queues to their leader, in as many requests as may be under way.
    fn produce(&mut self, address: &Arc<Address>, mut indices: Vec<usize>) -> Result<()> {
        let most = self.settings.requests_in_flight.clamp(1, REMEMBERED_BATCHES);
        while !indices.is_empty()
            && self.in_flight.get(address).is_none_or(|&requests| requests < most)
        {
            // The oldest go first, so that no partition starves behind those before it.
            indices.sort_by_key(|&index| self.queues.all[index].waiting_since());
            let mut bytes = 0;
            let fitting = indices.iter().take_while(|&&index| {
                let is_first = bytes == 0;
                bytes += self.queues.all[index].sendable_bytes().unwrap_or(0);
                is_first || bytes <= self.settings.request_bytes
            });
            let chosen = Vec::from_iter(fitting.copied());
            self.send_request(address, chosen);
            for &index in &indices {
                self.queues.all[index].seal_if_due(&mut self.queues.compressor)?;
            }
            indices.retain(|&index| self.queues.all[index].sendable_bytes().is_some());
        }
        Ok(())
    }

    /// Sends one request, with one batch of each of these queues.
    fn send_request(&mut self, address: &Arc<Address>, mut indices: Vec<usize>) {
        let queues = &mut self.queues.all;
        indices.sort_by(|&one, &other| {
            queues[one].routing.partition.cmp(&queues[other].routing.partition)
        });
        let (mut batches, mut entries) = (Vec::new(), Vec::new());
        for index in indices {
            let queue = &mut queues[index];
            let leader = queue.routing.route.as_ref().map(|route| route.leader);
            let Some((sequence, bytes)) = leader.and_then(|leader| queue.send(leader)) else {
                continue;
            };
            let entry = PartitionProduceData::default()
                .with_index(queue.routing.partition.partition.cast_signed());
            batches.push((index, sequence));
            entries.push(entry.with_records(Some(bytes)));
        }
        let topics = batches.iter().map(|&(index, _)| &queues[index].routing.partition.topic);
        let topic =
            |(name, all)| TopicProduceData::default().with_name(name).with_partition_data(all);
        let request = ProduceRequest::default()
            .with_transactional_id(self.identity.transactional_id())
            .with_acks(-1)
            .with_timeout_ms(
                self.cluster.settings.request_timeout.as_millis().try_into().unwrap_or(i32::MAX),
            )
            .with_topic_data(by_topic(topics.zip(entries)).map(topic).collect());
        let versions = self.identity.versions::<ProduceRequest>(12);
        let response = self.cluster.link(address, Lane::Records).ask_in(request, versions);
        *self.in_flight.entry(address.clone()).or_default() += 1;
        let address = address.clone();
        self.requests
            .push(response.map(|response| Event::Produced(address, batches, response)).boxed());
    }
}

fn undelivered(queue: &Queue, timeout: Duration) -> Error {
    let cause =
        queue.routing.trouble.as_ref().map_or(String::new(), |trouble| format!(": {trouble}"));
    let detail = format!("records were not acknowledged within {timeout:?}{cause}");
    Error::new(ErrorKind::GaveUp, detail).on(&queue.routing.partition)
}
