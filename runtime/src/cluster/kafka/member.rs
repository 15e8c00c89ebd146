//! Membership of the consumer group, on a thread that does nothing else and so is never late.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use millbeck_native::GroupMetadata;
use rdkafka::consumer::Consumer as _;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tokio::sync::{oneshot, watch};

use super::errors::{Listener, from_code, from_kafka};
use super::producer::KafkaProducer;
use super::{KafkaConsumer, new_consumer, settings};
use crate::blocking::{spawn_thread, thread_gone};
use crate::cluster::{Member, Producer, ProducerSpec, Result, Seat, is_transient};
use crate::config::Config;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
const DOING: &str = "join the group";

pub(super) struct GroupMember {
    config: Arc<Config>,
    /// The thread owns the consumer, because dropping that blocks while it leaves the group.
    consumer: Weak<KafkaConsumer>,
    seat: watch::Receiver<Seat>,
    /// Whether it is for good.
    leaving: Arc<OnceLock<bool>>,
}

impl GroupMember {
    pub async fn spawn(config: Arc<Config>, topic: String) -> Result<Self> {
        let (settings, listener) = (settings::member(&config), Listener::new(&config));
        let is_static = config.group_instance_id.is_some();
        let (publisher, seat) = watch::channel(Seat::default());
        let (created, outcome) = oneshot::channel();
        // Made first, so that a caller who gives up waiting still ends the thread.
        let mut member = Self { config, consumer: Weak::new(), seat, leaving: Arc::default() };
        let leaving = member.leaving.clone();
        let subscribe = move || {
            let consumer = new_consumer(&settings, listener)?;
            consumer.subscribe(&[&topic]).map_err(|error| from_kafka(DOING, &error))?;
            Ok(Arc::new(consumer))
        };
        spawn_thread("member", move || match subscribe() {
            Ok(consumer) => {
                let _ = created.send(Ok(Arc::downgrade(&consumer)));
                while leaving.get().is_none() {
                    poll(&consumer, &publisher);
                }
                // Closing does not take a static member out of its group, and unsubscribing does.
                if is_static && leaving.get() == Some(&true) {
                    let began = Instant::now();
                    consumer.unsubscribe();
                    while publisher.borrow().member_id.is_some() && began.elapsed() < LEAVE_TIMEOUT
                    {
                        poll(&consumer, &publisher);
                    }
                }
                drop(consumer);
                publisher.send_replace(Seat::default());
            }
            Err(error) => drop(created.send(Err(error))),
        })?;
        member.consumer = outcome.await.map_err(|_| thread_gone())??;
        Ok(member)
    }
}

fn poll(consumer: &KafkaConsumer, publisher: &watch::Sender<Seat>) {
    let error = consumer.poll(POLL_INTERVAL).and_then(|polled| polled.err());
    let fault = match &error {
        Some(KafkaError::MessageConsumptionFatal(_)) => {
            consumer.client().fatal_error().map(|(code, detail)| from_code(DOING, code, &detail))
        }
        Some(error) => Some(from_kafka(DOING, error)).filter(|error| !is_transient(error)),
        None => None,
    };
    let code = error.and_then(|error| error.rdkafka_error_code());
    let metadata = GroupMetadata::of(consumer);
    let generation = metadata.as_ref().map_or(-1, GroupMetadata::generation);
    let member_id = metadata.map(|metadata| metadata.member_id()).filter(|id| !id.is_empty());
    let leader = consumer.assignment().is_ok_and(|assigned| assigned.count() > 0);
    publisher.send_if_modified(|seat| {
        let refused =
            member_id.is_none() && (seat.refused || code == Some(Code::InconsistentGroupProtocol));
        let changed = fault.is_some()
            || (&seat.member_id, seat.generation, seat.refused, seat.leader)
                != (&member_id, generation, refused, leader);
        *seat = Seat { member_id, generation, refused, leader, fault: seat.fault.take().or(fault) };
        changed
    });
}

#[async_trait]
impl Member for GroupMember {
    fn seat(&self) -> watch::Receiver<Seat> {
        self.seat.clone()
    }

    async fn producer(&self, spec: ProducerSpec) -> Result<Box<dyn Producer>> {
        Ok(Box::new(KafkaProducer::spawn(&self.config, spec, self.consumer.clone()).await?))
    }

    async fn leave(&self, for_good: bool) {
        let _ = self.leaving.set(for_good);
        // The channel closes when the thread ends.
        let _ = self.seat.clone().wait_for(|_| false).await;
    }
}

impl Drop for GroupMember {
    fn drop(&mut self) {
        let _ = self.leaving.set(false);
    }
}
