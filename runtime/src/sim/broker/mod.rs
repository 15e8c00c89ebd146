//! Three simulated brokers, which speak Kafka's protocol to the real fetcher and producer. Their logs, groups and
//! offsets are those of the in-memory cluster.
//!
//! `connection` delays, loses and repeats messages. `leaders` moves partitions among the brokers and answers
//! questions about them, `fetch` and `produce` move records, and `coordinator` has transactions and offsets.

mod connection;
mod coordinator;
mod fetch;
mod leaders;
mod produce;

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey};
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use kafka_protocol::protocol::StrBytes;
use rand::Rng;
use uuid::Uuid;

pub(super) use self::connection::SimulatedHost;
use super::lock;
use super::network::Link;
use super::world::Shared;
use crate::clients::memory::broker::Broker as Store;

const BROKERS: i32 = 3;
const PORT: i32 = 9092;
/// The brokers' addresses.
pub(super) const BOOTSTRAP_SERVERS: &str = "0,1,2";

/// A partition, by its topic's id.
type Partition = (Uuid, i32);
type Outcome<T> = Result<T, ResponseError>;

/// What the brokers know besides what the in-memory cluster stores.
#[derive(Default)]
pub(super) struct Brokers {
    /// Whether they have the newest requests and the second transaction protocol, or are as Kafka 2.8 is.
    is_modern: bool,
    /// The size above which a batch of several records is refused.
    max_batch_bytes: usize,
    leaders: BTreeMap<Partition, leaders::Leadership>,
    /// By partition and producer id.
    sequences: BTreeMap<(Partition, i64), produce::Sequences>,
    transactionals: BTreeMap<String, coordinator::Transactional>,
    /// The producer id of each transaction, by the in-memory cluster's number for it.
    producers: BTreeMap<u64, i64>,
}

impl Brokers {
    pub fn new(dice: &mut impl Rng) -> Self {
        let max_batch_bytes = if dice.random_bool(0.2) { 600 } else { usize::MAX };
        Self { is_modern: dice.random_bool(0.5), max_batch_bytes, ..Self::default() }
    }

    fn api_versions(&self) -> ApiVersionsResponse {
        let of_api = |key: ApiKey| {
            let newest = match key {
                ApiKey::Fetch if !self.is_modern => 12,
                ApiKey::Produce if !self.is_modern => 9,
                _ => key.valid_versions().max,
            };
            ApiVersion::default().with_api_key(key as i16).with_max_version(newest)
        };
        let feature = FinalizedFeatureKey::default()
            .with_name(text("transaction.version"))
            .with_max_version_level(if self.is_modern { 2 } else { 0 });
        ApiVersionsResponse::default()
            .with_api_keys(ApiKey::iter().map(of_api).collect())
            .with_finalized_features(vec![feature])
    }
}

/// One broker, as it serves one process.
#[derive(Clone)]
struct Broker {
    id: i32,
    link: Arc<Link>,
}

impl Broker {
    fn world(&self) -> &Shared {
        &self.link.world
    }

    fn inspect<T>(&self, look: impl FnOnce(&mut Brokers, &mut Store) -> T) -> T {
        self.world().cluster.inspect(|store| look(&mut lock(&self.world().brokers), store))
    }

    /// Like `inspect`, but also wakes the fetches that wait.
    fn change<T>(&self, change: impl FnOnce(&mut Brokers, &mut Store) -> T) -> T {
        self.world().cluster.change(|store| change(&mut lock(&self.world().brokers), store))
    }

    /// Now and then fails with an error that asks the client to try again.
    fn hiccup(&self, error: ResponseError) -> Outcome<()> {
        if self.world().chance(0.02) { Err(error) } else { Ok(()) }
    }
}

fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

fn code_of<T>(outcome: &Outcome<T>) -> i16 {
    outcome.as_ref().err().map_or(0, ResponseError::code)
}
