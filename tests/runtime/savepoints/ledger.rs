//! An application with key-value, window, session, buffer and join state, a steady load for it, and a plain model
//! of what its stores must hold afterwards.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use millbeck::dsl::{JoinWindows, SessionWindows, StreamsBuilder, TimeWindows};
use millbeck::serdes::{Bool, Utf8};
use millbeck::{Application, ConfigBuilder, Optimization, Repartition, Topology};
use rdkafka::producer::{BaseProducer, Producer};

use super::rows;
use crate::bed::*;
use crate::kafka::{Raw, blocking, send};

const KEYS: i64 = 50;
const WINDOW_MS: i64 = 2000;
const GAP_MS: i64 = 600;
/// How long after an order its payment comes. Every third order has none.
const DELAY_MS: i64 = 200;
/// The time of each key's last order, which closes every earlier window.
const END: i64 = 1_000_000_000;

fn millis(span: i64) -> Duration {
    Duration::from_millis(span as u64)
}

/// The key and the time of an order. A pause after every 400 ends the sessions.
fn order(number: i64) -> (String, i64) {
    (format!("k{}", number % KEYS), 1_000_000 + number * 10 + number / 400 * 5000)
}

fn is_paid(number: i64) -> bool {
    number % 3 != 0
}

pub struct Ledger {
    pub orders: String,
    pub payments: String,
    /// How many orders have been sent.
    sent: Arc<AtomicI64>,
}

impl Ledger {
    pub async fn new(bed: &Bed) -> Self {
        let (orders, payments) = tokio::join!(bed.topic("orders", 4), bed.topic("payments", 4));
        Self { orders, payments, sent: Arc::default() }
    }

    /// With `fixed`, both inputs first go through repartitions of so many partitions.
    pub fn topology(&self, fixed: Option<u32>) -> Topology {
        let builder = StreamsBuilder::new();
        let [orders, payments] =
            [(&self.orders, "orders"), (&self.payments, "payments")].map(|(topic, name)| {
                let stream = builder.stream(&**topic, Utf8, Utf8);
                match fixed {
                    Some(count) => stream.repartition(Repartition::named(name).partitions(count)),
                    None => stream,
                }
            });
        let _ = orders.group_by_key().count("totals");
        let _ = orders
            .group_by_key()
            .windowed_by(SessionWindows::of_gap(millis(GAP_MS)))
            .count("sessions");
        let windows = orders
            .group_by_key()
            .windowed_by(TimeWindows::tumbling(millis(WINDOW_MS)))
            .count("windows");
        let closed = windows.suppress_until_window_closes("open").updates();
        let _ = closed
            .group_by(|window, _| Ok(window.key), Utf8)
            .reduce(|sum, more| Ok(sum + more), "closed");
        // The grace covers the time by which one input's producer can be ahead of the other's.
        let near = JoinWindows::within(millis(DELAY_MS)).grace(millis(END / 100));
        let joined =
            orders.left_join(&payments, near, "paid", |_, _, payment| Ok(payment.is_some()));
        let by_outcome =
            joined.with_value_serde(Bool).group_by(|key, paid| Ok(format!("{key} {paid}")), Utf8);
        let _ = by_outcome.count("outcomes");
        builder.build(Optimization::NONE).unwrap()
    }

    pub async fn start_two(&self, bed: &Bed, fixed: Option<u32>) -> [Application; 2] {
        let topology = self.topology(fixed);
        // Repartition records are deleted as soon as can be, so that a savepoint has to be quick enough.
        // Expired windows stay in their changelogs, where `assert_exact` reads them.
        let purging = |config: ConfigBuilder| {
            let config = config.set("repartition.purge.interval.ms", 100);
            config.set("windowstore.changelog.additional.retention.ms", END)
        };
        let start = |name| bed.start_in(name, &topology, purging);
        let (one, other) = tokio::join!(start("one"), start("other"));
        until(async || [&one, &other].iter().all(|it| !it.tasks().is_empty())).await;
        [one, other]
    }

    /// Sends orders and payments for as long as `work` takes, and at least 300 orders both before and after it.
    pub async fn under_load<T>(&self, bed: &Bed, work: impl Future<Output = T>) -> T {
        let settings = [("partitioner", "murmur2_random"), ("enable.idempotence", "true")];
        let producer: BaseProducer = bed.broker().config(&settings).create().unwrap();
        let (orders, payments) = (self.orders.clone(), self.payments.clone());
        let (sent, is_over) = (self.sent.clone(), Arc::new(AtomicBool::new(false)));
        // This ends the thread even if `work` panics.
        let going = Arc::downgrade(&is_over);
        let load = blocking(move || {
            while going.upgrade().is_some_and(|it| !it.load(Ordering::Relaxed)) {
                let number = sent.fetch_add(1, Ordering::Relaxed);
                let (key, time) = order(number);
                send(&producer, &orders, &raw(&key, "order", time));
                // The payment for an earlier order, so that some pairs are on either side of every cut.
                payment(number - DELAY_MS / 10)
                    .iter()
                    .for_each(|it| send(&producer, &payments, it));
                producer.poll(Duration::ZERO);
                std::thread::sleep(Duration::from_millis(2));
            }
            producer.flush(PATIENCE).unwrap();
        });
        let more = async || {
            let goal = self.sent.load(Ordering::Relaxed) + 300;
            until(async || self.sent.load(Ordering::Relaxed) >= goal).await;
        };
        let work = async {
            more().await;
            let outcome = work.await;
            more().await;
            is_over.store(true, Ordering::Relaxed);
            outcome
        };
        tokio::join!(load, work).1
    }

    /// Sends the payments that are due, and then a last order and payment for each key.
    pub async fn end(&self, bed: &Bed) {
        let sent = self.sent.load(Ordering::Relaxed);
        bed.produce(&self.payments, (sent - DELAY_MS / 10..sent).filter_map(payment)).await;
        for topic in [&self.payments, &self.orders] {
            bed.produce(topic, (0..KEYS).map(|key| raw(&format!("k{key}"), "last", END))).await;
        }
    }

    /// Checks every row of every store of numbers.
    pub async fn assert_exact(&self, bed: &Bed) {
        let mut stores = BTreeMap::<&str, BTreeMap<Vec<u8>, i64>>::new();
        let mut add = |store, key: &[&[u8]], count| {
            *stores.entry(store).or_default().entry(key.concat()).or_default() += count
        };
        let mut sessions = BTreeMap::<String, Vec<(i64, i64, i64)>>::new();
        let orders = (0..self.sent.load(Ordering::Relaxed)).map(|it| (order(it), is_paid(it)));
        for ((key, time), is_paid) in
            orders.chain((0..KEYS).map(|key| ((format!("k{key}"), END), true)))
        {
            add("totals", &[key.as_bytes()], 1);
            add("windows", &[key.as_bytes(), &(time - time % WINDOW_MS).to_be_bytes(), &[0; 4]], 1);
            add("closed", &[key.as_bytes()], i64::from(time < END));
            add("outcomes", &[format!("{key} {is_paid}").as_bytes()], 1);
            let own = sessions.entry(key).or_default();
            let (start, _, count) =
                own.pop_if(|last| time - last.1 <= GAP_MS).unwrap_or((time, time, 0));
            own.push((start, time, count + 1));
        }
        for (key, own) in sessions {
            for (start, end, count) in own {
                add("sessions", &[key.as_bytes(), &end.to_be_bytes(), &start.to_be_bytes()], count);
            }
        }
        for (store, expected) in stores {
            let found = rows(bed, store).await;
            let wrong = expected.iter().find(|(key, count)| found.get(*key) != Some(count));
            let wrong =
                wrong.map(|(key, count)| (key.escape_ascii().to_string(), count, found.get(key)));
            assert_eq!((wrong, found.len()), (None, expected.len()), "{store}");
        }
    }
}

fn payment(number: i64) -> Option<Raw> {
    let (key, time) = order(number);
    (number >= 0 && is_paid(number)).then(|| raw(&key, "payment", time + DELAY_MS))
}

/// Processes all input, and closes both instances.
pub async fn finish_two([one, other]: [Application; 2]) {
    within(one.drain()).await.unwrap();
    let closed = tokio::join!(one.close(), other.close());
    closed.0.and(closed.1).unwrap();
}
