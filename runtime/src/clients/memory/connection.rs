//! Implements `Cluster`, `Consumer` and `Member` on the in-memory cluster.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream;
use millbeck_core::{Error, ErrorKind, LogPosition, TopicPartition};
use tokio::sync::watch;

use super::MemoryCluster;
use super::broker::{StoredMember, StoredTopic};
use super::producer::MemoryProducer;
use crate::cluster::{
    Cluster, CommittedOffset, Consumer, Feed, Group, Member, MembershipState, Producer,
    ProducerSpec, Purpose, Result, TopicConfig, TopicInfo, TopicSpec,
};
use crate::config::Config;

#[derive(Clone)]
pub(crate) struct Connection {
    pub(super) cluster: MemoryCluster,
    pub(super) config: Arc<Config>,
}

impl Connection {
    pub fn new(cluster: &MemoryCluster, config: &Arc<Config>) -> Self {
        Self { cluster: cluster.clone(), config: config.clone() }
    }

    fn of_topics<T>(
        &self,
        names: Vec<String>,
        read: impl Fn(&StoredTopic) -> T,
    ) -> BTreeMap<String, T> {
        self.cluster.inspect(|broker| {
            names
                .into_iter()
                .filter_map(|name| broker.topics.get(&name).map(|topic| (name, read(topic))))
                .collect()
        })
    }
}

#[async_trait]
impl Cluster for Connection {
    async fn topic_names(&self) -> Result<Vec<String>> {
        Ok(self.cluster.inspect(|broker| broker.topics.keys().cloned().collect()))
    }

    async fn describe(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicInfo>> {
        Ok(self.of_topics(topics, |topic| TopicInfo {
            id: topic.id,
            partitions: topic.logs.len() as u32,
            replicas: 1,
        }))
    }

    async fn topic_configs(&self, topics: Vec<String>) -> Result<BTreeMap<String, TopicConfig>> {
        Ok(self.of_topics(topics, |topic| topic.config.clone()))
    }

    async fn create_topics(&self, topics: Vec<TopicSpec>, _replicas: u32) -> Result<()> {
        self.cluster
            .change(|broker| topics.into_iter().for_each(|topic| broker.create_topic(topic)));
        Ok(())
    }

    async fn alter_topic(&self, topic: &str, settings: TopicConfig) -> Result<()> {
        let altered = self
            .cluster
            .change(|broker| broker.topics.get_mut(topic).map(|it| it.config.extend(settings)));
        altered.ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "there is no such topic").on_topic(topic)
        })
    }

    async fn delete_records(&self, before: Vec<(TopicPartition, i64)>) -> Result<()> {
        self.cluster.change(|broker| {
            before
                .iter()
                .try_for_each(|(at, offset)| broker.log(at).map(|log| drop(log.take_head(*offset))))
        })
    }

    async fn extent(&self, partition: &TopicPartition) -> Result<Range<i64>> {
        self.cluster.inspect(|broker| broker.log(partition).map(|log| log.extent()))
    }

    async fn ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>> {
        self.cluster.inspect(|broker| {
            partitions.iter().map(|at| Ok(broker.log(at)?.extent().end)).collect()
        })
    }

    async fn stable_ends(&self, partitions: Vec<TopicPartition>) -> Result<Vec<i64>> {
        self.cluster.inspect(|broker| {
            partitions.iter().map(|at| Ok(broker.log(at)?.stable_end())).collect()
        })
    }

    async fn committed_so_far(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        self.cluster.inspect(|broker| {
            let offsets = &broker.group(self.config.application_id()).offsets;
            Ok(partitions.iter().map(|at| offsets.get(at).cloned()).collect())
        })
    }

    async fn committed(
        &self,
        partitions: Vec<TopicPartition>,
    ) -> Result<Vec<Option<CommittedOffset>>> {
        let (group, mut changes) =
            (self.config.application_id(), self.cluster.0.changes.subscribe());
        loop {
            let settled = self.cluster.inspect(|broker| {
                let own = broker.open_transactions().filter(|it| it.group == group);
                let held = own.flat_map(|it| &it.offsets).any(|(at, _)| partitions.contains(at));
                let offsets = &broker.group(group).offsets;
                (!held).then(|| partitions.iter().map(|at| offsets.get(at).cloned()).collect())
            });
            if let Some(offsets) = settled {
                return Ok(offsets);
            }
            // The transaction's timeout ends this wait.
            let _ = changes.changed().await;
        }
    }

    async fn offsets_of(&self, group: &str) -> Result<BTreeMap<TopicPartition, i64>> {
        self.cluster.inspect(|broker| {
            Ok(broker.group(group).offsets.iter().map(|(at, it)| (at.clone(), it.offset)).collect())
        })
    }

    async fn group(&self) -> Result<Group> {
        self.cluster.inspect(|broker| {
            let group = broker.group(self.config.application_id());
            let (states, stable) = (&group.members, !group.members.is_empty());
            let members = states
                .iter()
                .filter_map(|it| it.membership_state.borrow().member_id.clone())
                .collect();
            Ok(Group { exists: stable || !group.offsets.is_empty(), ours: stable, stable, members })
        })
    }

    async fn consumer(&self, purpose: Purpose, _partitions: usize) -> Result<Arc<dyn Consumer>> {
        let committed_only = self.config.reads_committed(purpose);
        Ok(Arc::new(MemoryConsumer { cluster: self.cluster.clone(), committed_only }))
    }

    async fn join(&self, _topic: &str) -> Result<Arc<dyn Member>> {
        let membership_state = self.cluster.change(|broker| {
            let membership_state = watch::Sender::new(MembershipState {
                member_id: Some(broker.fresh_member_id()),
                ..MembershipState::default()
            });
            let instance_id = self.config.group_instance_id.clone();
            let member = StoredMember { instance_id, membership_state: membership_state.clone() };
            broker.group(self.config.application_id()).join(member);
            membership_state
        });
        Ok(Arc::new(MemoryMember { connection: self.clone(), membership_state }))
    }
}

struct MemoryConsumer {
    cluster: MemoryCluster,
    committed_only: bool,
}

impl Consumer for MemoryConsumer {
    fn read(&self, partition: TopicPartition, LogPosition { offset, .. }: LogPosition) -> Feed {
        let (cluster, committed_only) = (self.cluster.clone(), self.committed_only);
        // The state is the next offset, and whether the reader knows that it has caught up.
        let next = move |state: Option<(i64, bool)>| {
            let (cluster, at) = (cluster.clone(), partition.clone());
            async move {
                let (offset, caught_up) = state?;
                let mut changes = cluster.0.changes.subscribe();
                let out_of_range = || {
                    Error::new(ErrorKind::Unavailable, "an offset is out of range")
                        .on_partition(&at)
                };
                loop {
                    let fetched = cluster.inspect(|broker| {
                        broker.log(&at).map(|log| log.fetch(offset, committed_only))
                    });
                    match fetched
                        .and_then(|fetched| fetched.ok_or_else(|| out_of_range().at_offset(offset)))
                    {
                        Ok(fetched) if caught_up && fetched.next_offset == offset => {
                            changes.changed().await.ok()?
                        }
                        Ok(fetched) => {
                            let state = Some((fetched.next_offset, fetched.caught_up));
                            return Some((Ok(fetched), state));
                        }
                        Err(error) => return Some((Err(error), None)),
                    }
                }
            }
        };
        Box::pin(stream::unfold(Some((offset, false)), next))
    }
}

struct MemoryMember {
    connection: Connection,
    membership_state: watch::Sender<MembershipState>,
}

impl MemoryMember {
    fn quit(&self, for_good: bool) {
        let (Connection { cluster, config }, membership_state) =
            (self.connection.clone(), self.membership_state.clone());
        let session =
            config.group_instance_id.as_ref().filter(|_| !for_good).map(|_| config.session_timeout);
        let remove = move || {
            cluster.change(|it| it.group(config.application_id()).remove(&membership_state))
        };
        match session.zip(tokio::runtime::Handle::try_current().ok()) {
            Some((session, runtime)) => drop(runtime.spawn(async move {
                tokio::time::sleep(session).await;
                remove();
            })),
            None => remove(),
        }
    }
}

#[async_trait]
impl Member for MemoryMember {
    fn membership_state(&self) -> watch::Receiver<MembershipState> {
        self.membership_state.subscribe()
    }

    async fn producer(&self, spec: ProducerSpec) -> Result<Box<dyn Producer>> {
        Ok(Box::new(MemoryProducer::new(self.connection.clone(), self.membership_state(), spec)))
    }

    async fn leave(&self, for_good: bool) {
        self.quit(for_good);
    }
}

impl Drop for MemoryMember {
    fn drop(&mut self) {
        self.quit(false);
    }
}
