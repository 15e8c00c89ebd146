//! The thread that serves a producer's delivery reports, and implements `linger.ms`.
//!
//! librdkafka's own `linger.ms` is not usable. While a partition has a request in flight and an overdue
//! record waiting behind it, librdkafka's broker thread spins, so a slow broker would cost a whole core
//! (see `rd_kafka_toppar_producer_serve`). Millbeck therefore sets a linger so long that no record is
//! overdue, and sends records with short flushes ("pulses").

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use millbeck_core::{Error, TopicPartition};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, DeliveryResult};
use rdkafka::producer::{BaseProducer, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};

use super::context::KafkaContext;
use super::errors::from_kafka;
use super::unanswered::Unanswered;
use crate::base::blocking::spawn_thread;
use crate::cluster::{Ends, Result, is_transient};

/// The delivery opaque that marks a record whose offset should be reported.
pub(super) const TRACKED: usize = 1;
/// A shorter linger than this is left to librdkafka: flushing that often would spin as well.
pub(super) const SHORTEST_OWN_LINGER: Duration = Duration::from_millis(20);
const LONGEST_POLL: Duration = Duration::from_millis(100);
/// The poll interval of a producer with no records, which bounds the delay of its errors and token
/// refreshes.
const IDLE_POLL: Duration = Duration::from_millis(500);
const FLUSH_PULSE: Duration = Duration::from_millis(1);
const LONG_PULSE: Duration = Duration::from_millis(8);
const SHORT_QUEUE_RECORDS: i32 = 2000;

pub(super) type Polled = Arc<BaseProducer<Deliveries>>;

/// Creates a producer and its polling thread. Once the caller drops its handle, the thread drops the
/// producer and ends.
pub(super) fn polled_producer(
    settings: &ClientConfig,
    context: KafkaContext,
    linger: Duration,
) -> Result<Polled> {
    let (wake, woken) = crossbeam_channel::bounded(1);
    let producer = settings.create_with_context(Deliveries {
        context,
        outcome: Mutex::default(),
        unanswered: Unanswered::default(),
        wake,
    });
    let producer: Polled =
        Arc::new(producer.map_err(|error| from_kafka("create a producer", &error))?);
    let polled = producer.clone();
    spawn_thread("deliver", move || {
        let mut pulsed = Instant::now();
        while Arc::strong_count(&polled) > 1 {
            polled.context().context.maintain(polled.client());
            if polled.in_flight_count() == 0 && woken.recv_timeout(IDLE_POLL).is_err() {
                polled.poll(Duration::ZERO);
                continue;
            }
            polled.poll(linger.clamp(SHORTEST_OWN_LINGER, LONGEST_POLL));
            if pulsed.elapsed() >= linger && polled.in_flight_count() > 0 {
                pulsed = Instant::now();
                pulse(&polled);
            }
        }
    })?;
    Ok(producer)
}

/// Flushes briefly, to send the lingering records. Returns whether everything has been delivered.
pub(super) fn pulse(producer: &Polled) -> bool {
    millbeck_native::flush(producer.client(), FLUSH_PULSE)
}

/// The first `pulse` of a caller that waits for delivery. It lasts longer if the queue is short: such a
/// queue is likely to be delivered within the pulse, with no records left behind a request to make
/// librdkafka spin.
pub(super) fn first_pulse(producer: &Polled) -> bool {
    let short = producer.in_flight_count() < SHORT_QUEUE_RECORDS;
    millbeck_native::flush(producer.client(), if short { LONG_PULSE } else { FLUSH_PULSE })
}

/// The producer's context, which receives every delivery report on the polling thread.
pub(super) struct Deliveries {
    pub context: KafkaContext,
    outcome: Mutex<Outcome>,
    pub unanswered: Unanswered,
    wake: Sender<()>,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub ends: Ends,
    pub failure: Option<Error>,
}

impl Deliveries {
    /// Tells the polling thread that there are records.
    pub fn wake(&self) {
        let _ = self.wake.try_send(());
    }

    pub fn outcome(&self) -> MutexGuard<'_, Outcome> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientContext for Deliveries {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.unanswered.note_log_line(facility, message);
        self.context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }
}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, opaque: usize) {
        let place = |message: &BorrowedMessage<'_>| {
            TopicPartition::new(message.topic(), message.partition().cast_unsigned())
        };
        match result {
            // A retry that the broker finds to be a duplicate has no offset. Keeping the older position is
            // safe.
            Ok(message) if opaque == TRACKED && message.offset() >= 0 => {
                self.outcome().ends.insert(place(message), (message.offset() + 1).into());
            }
            Ok(_) => {}
            Err((error, message)) => {
                let failure = &mut self.outcome().failure;
                // One rejected record fails those around it too. Keep the error that names the real cause.
                let purged = matches!(
                    error.rdkafka_error_code(),
                    Some(Code::PurgeQueue | Code::PurgeInflight)
                );
                if failure.as_ref().is_none_or(|first| is_transient(first) && !purged) {
                    let doing = format!(
                        "deliver a record of {} bytes",
                        message.key_len() + message.payload_len()
                    );
                    *failure = Some(from_kafka(&doing, error).on_partition(&place(message)));
                }
            }
        }
    }
}
