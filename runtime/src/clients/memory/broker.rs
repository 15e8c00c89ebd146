//! The in-memory cluster's state: topics, groups and transactions.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use millbeck_core::{Error, ErrorKind, TopicPartition};
use tokio::sync::watch;

use super::Fault;
use super::log::Log;
use crate::cluster::{CommittedOffset, MembershipState, Result, TopicConfig, TopicSpec};

pub(crate) struct StoredTopic {
    pub id: u128,
    pub config: TopicConfig,
    pub logs: Vec<Log>,
}

pub(crate) struct StoredMember {
    pub instance_id: Option<String>,
    pub membership_state: watch::Sender<MembershipState>,
}

#[derive(Default)]
pub(crate) struct StoredGroup {
    /// The members, in the order in which they joined. The first is the leader.
    pub members: Vec<StoredMember>,
    pub offsets: HashMap<TopicPartition, CommittedOffset>,
    pub generation: i32,
}

impl StoredGroup {
    /// Adds a member. A static member replaces and fences its predecessor, without a rebalance.
    pub fn join(&mut self, member: StoredMember) {
        let same = |other: &&mut StoredMember| {
            other.instance_id.is_some() && other.instance_id == member.instance_id
        };
        if let Some(place) = self.members.iter_mut().find(same) {
            let fenced =
                Error::new(ErrorKind::Config, "another instance has taken this one's place")
                    .advise("Give each instance its own group.instance.id");
            let membership_state =
                MembershipState { fault: Some(fenced), ..MembershipState::default() };
            std::mem::replace(place, member).membership_state.send_replace(membership_state);
        } else {
            self.members.push(member);
            self.generation += 1;
        }
        self.elect();
    }

    pub fn remove(&mut self, membership_state: &watch::Sender<MembershipState>) {
        if let Some(place) =
            self.members.iter().position(|it| it.membership_state.same_channel(membership_state))
        {
            self.members.remove(place).membership_state.send_replace(MembershipState::default());
            self.generation += 1;
            self.elect();
        }
    }

    fn elect(&self) {
        for (place, member) in self.members.iter().enumerate() {
            member
                .membership_state
                .send_modify(|it| (it.leader, it.generation) = (place == 0, self.generation));
        }
    }
}

/// What the transaction coordinator knows of one transactional id.
#[derive(Default)]
pub(crate) struct Transactional {
    /// The current producer epoch. Producers with an older one are fenced.
    pub epoch: u64,
    pub open: Option<Transaction>,
}

#[derive(Default)]
pub(crate) struct Transaction {
    pub number: u64,
    pub partitions: BTreeSet<TopicPartition>,
    /// The offsets that commit with the transaction, for `group`.
    pub offsets: Vec<(TopicPartition, CommittedOffset)>,
    pub group: String,
}

#[derive(Default)]
pub(crate) struct Broker {
    pub topics: BTreeMap<String, StoredTopic>,
    pub groups: BTreeMap<String, StoredGroup>,
    pub transactionals: HashMap<String, Transactional>,
    /// The injected faults. Each waits for the next request that it applies to.
    pub faults: VecDeque<Fault>,
    /// The upper half of every topic id. It differs between clusters, so that state left on disk from one
    /// cluster is never mistaken for another's.
    pub id: Option<u64>,
    issued: u64,
}

impl Broker {
    pub fn fresh_number(&mut self) -> u64 {
        self.issued += 1;
        self.issued
    }

    pub fn create_topic(&mut self, spec: TopicSpec) {
        let cluster = *self.id.get_or_insert_with(|| uuid::Uuid::new_v4().as_u64_pair().0);
        let id = u128::from(cluster) << 64 | u128::from(self.fresh_number());
        self.topics.entry(spec.name).or_insert_with(|| StoredTopic {
            id,
            config: spec.config,
            logs: (0..spec.partitions).map(|_| Log::default()).collect(),
        });
    }

    pub fn log(&mut self, at: &TopicPartition) -> Result<&mut Log> {
        let log = self
            .topics
            .get_mut(&*at.topic)
            .and_then(|topic| topic.logs.get_mut(at.partition as usize));
        log.ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "there is no such partition").on_partition(at)
        })
    }

    pub fn group(&mut self, name: &str) -> &mut StoredGroup {
        self.groups.entry(name.to_owned()).or_default()
    }

    pub fn fresh_member_id(&mut self) -> String {
        format!("member-{}", self.fresh_number())
    }

    pub fn evict_members(&mut self) {
        self.groups.values_mut().for_each(|group| group.generation += 1);
        let members = self.groups.values().flat_map(|group| &group.members);
        for membership_state in
            Vec::from_iter(members.map(|member| member.membership_state.clone()))
        {
            let member_id = Some(self.fresh_member_id());
            membership_state.send_modify(|membership_state| membership_state.member_id = member_id);
        }
        self.groups.values().for_each(StoredGroup::elect);
    }

    /// Fails if `fault` has been injected, and removes it.
    pub fn take_fault(&mut self, fault: Fault) -> Result<()> {
        let Some(place) = self.faults.iter().position(|it| *it == fault) else { return Ok(()) };
        self.faults.remove(place);
        Err(Error::new(ErrorKind::Unavailable, format!("the injected fault {fault:?}")))
    }

    pub fn open_transactions(&self) -> impl Iterator<Item = &Transaction> {
        self.transactionals.values().filter_map(|it| it.open.as_ref())
    }

    pub fn end_transaction(&mut self, id: &str, commit: bool) {
        let open =
            self.transactionals.get_mut(id).and_then(|transactional| transactional.open.take());
        let Some(Transaction { number, partitions, offsets, group }) = open else { return };
        if commit {
            self.group(&group).offsets.extend(offsets);
        }
        for partition in partitions {
            if let Ok(log) = self.log(&partition) {
                log.end_transaction(number, commit);
            }
        }
    }

    /// Aborts the id's open transaction, fences its producer, and returns the new epoch.
    pub fn fence(&mut self, id: &str) -> u64 {
        self.end_transaction(id, false);
        let transactional = self.transactionals.entry(id.to_owned()).or_default();
        transactional.epoch += 1;
        transactional.epoch
    }
}
