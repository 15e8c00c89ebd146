//! Producers on the batch path. They commit in the name of a group member that another client keeps.

use std::sync::Arc;

use async_trait::async_trait;
use millbeck_core::{Batch, LogPosition, TopicPartition};
use millbeck_wire::{Committed, ErrorKind, GroupMember};
use tokio::sync::watch;

use super::errors::from_wire;
use super::{NewHost, Work, settings};
use crate::cluster::{
    CommittedOffset, Ends, Member, MembershipState, Producer, ProducerSpec, Result, evicted,
};
use crate::config::{Client, Config};

/// Creates the producers of one member.
pub(crate) struct Producers {
    pub(super) config: Arc<Config>,
    pub(super) new_host: NewHost,
    pub(super) membership_state: watch::Receiver<MembershipState>,
}

impl Producers {
    pub async fn create(&self, spec: ProducerSpec) -> Result<Box<dyn Producer>> {
        let host = (self.new_host)(&self.config, Client::Producer, Work::Produce)?;
        let doing = if spec.transactional_id.is_some() {
            "initialize transactions"
        } else {
            "create a producer"
        };
        let (settings, produce) = settings::producer(&self.config, spec);
        let producer = millbeck_wire::Producer::new(host, settings, produce)
            .await
            .map_err(from_wire(doing))?;
        let (config, membership_state) = (self.config.clone(), self.membership_state.clone());
        Ok(Box::new(BatchProducer { producer, config, membership_state }))
    }
}

/// Another client's member, with its producers replaced.
pub(super) struct BatchMember {
    pub member: Arc<dyn Member>,
    pub producers: Producers,
}

#[async_trait]
impl Member for BatchMember {
    fn membership_state(&self) -> watch::Receiver<MembershipState> {
        self.member.membership_state()
    }

    async fn producer(&self, spec: ProducerSpec) -> Result<Box<dyn Producer>> {
        self.producers.create(spec).await
    }

    async fn leave(&self, for_good: bool) {
        self.member.leave(for_good).await;
    }
}

struct BatchProducer {
    producer: millbeck_wire::Producer,
    config: Arc<Config>,
    membership_state: watch::Receiver<MembershipState>,
}

#[async_trait]
impl Producer for BatchProducer {
    async fn send(&mut self, topic: Arc<str>, records: Batch<u32>, track: bool) -> Result<()> {
        self.producer.send(topic, records, track).await.map_err(from_wire("deliver records"))
    }

    async fn flush(&mut self) -> Result<Ends> {
        self.producer.flush().await.map_err(from_wire("deliver records"))
    }

    async fn commit(
        &mut self,
        offsets: Vec<(TopicPartition, CommittedOffset)>,
        member_id: &str,
    ) -> Result<()> {
        let (state, claimed) = (self.membership_state.clone(), member_id.to_owned());
        let generation = move || {
            let state = state.borrow();
            // A broker takes a negative generation for a commit from outside the group, which it does not fence.
            (state.member_id.as_ref() == Some(&claimed)).then_some(state.generation.max(0))
        };
        let member = GroupMember {
            group: self.config.application_id().into(),
            id: member_id.into(),
            instance_id: self.config.group_instance_id.clone(),
            generation: Arc::new(generation),
        };
        let convert = |(at, CommittedOffset { offset, leader_epoch, metadata })| {
            (at, Committed { position: LogPosition { offset, leader_epoch }, metadata })
        };
        let outcome =
            self.producer.commit(offsets.into_iter().map(convert).collect(), member).await;
        outcome.map_err(|error| match error.kind {
            ErrorKind::Evicted => evicted(member_id),
            _ => from_wire("commit")(error),
        })
    }

    async fn abort(&mut self) {
        self.producer.abort().await;
    }
}
