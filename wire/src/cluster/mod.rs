//! What one client knows of the cluster, and its connections to the brokers.
//!
//! `Cluster` asks the brokers, `metadata` keeps their answers, and `routing` follows one partition from leader
//! to leader.

mod metadata;
mod routing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{FindCoordinatorRequest, MetadataRequest, MetadataResponse};
use tokio::time::{Instant, sleep, timeout};

pub(crate) use self::metadata::{Leader, Metadata, Route};
pub(crate) use self::routing::{Refresh, Routing};
use crate::connection::{Api, Link, Versions, text};
use crate::error::{Error, ErrorKind, Result};
use crate::host::Host;
use crate::lock;
use crate::settings::{Address, Settings};

/// If a broker has not answered a question that any can answer within this time, the next is asked as well.
const NEXT_BROKER_AFTER: Duration = Duration::from_millis(500);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Which of the connections to a broker. A broker serves one request of a connection at a time, so requests
/// that must not wait for each other need one each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// Metadata, offsets and transactions.
    Control,
    /// Produce requests, and fetches that the broker answers at once.
    Records,
    /// Fetches that wait for new records.
    Watch,
}

/// The broker that keeps a group's offsets, or a transactional id's state.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Coordinator {
    Group(String),
    Transaction(String),
}

pub(crate) struct Cluster {
    pub host: Arc<dyn Host>,
    pub settings: Arc<Settings>,
    metadata: Mutex<Metadata>,
    contacts: Mutex<Contacts>,
    /// Held during a refresh, so that answers are applied in the order in which they were asked for.
    refreshing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Contacts {
    links: BTreeMap<(Address, Lane), Link>,
    coordinators: BTreeMap<Coordinator, Address>,
    /// The broker to ask first for what any can answer.
    favourite: Option<Address>,
    warned: Option<Instant>,
    /// How many calls of `persist` have succeeded.
    successes: u64,
}

impl Cluster {
    pub fn new(host: Arc<dyn Host>, settings: Settings) -> Arc<Self> {
        let (metadata, contacts, refreshing) = Default::default();
        Arc::new(Self { host, settings: Arc::new(settings), metadata, contacts, refreshing })
    }

    pub fn metadata(&self) -> MutexGuard<'_, Metadata> {
        lock(&self.metadata)
    }

    /// The connection to `address`, which is opened if there is none.
    pub fn link(&self, address: &Address, lane: Lane) -> Link {
        let (links, key) = (&mut lock(&self.contacts).links, (address.clone(), lane));
        if let Some(link) = links.get(&key).filter(|link| !link.is_closed()) {
            return link.clone();
        }
        links.retain(|_, link| !link.is_closed());
        let link = Link::open(&self.host, &self.settings, address.clone());
        links.insert(key, link.clone());
        link
    }

    /// Logs an error after which the client tries again. Only a broker that is out of reach is worth a warning.
    pub fn log_retry(&self, error: &Error) {
        let warned = &mut lock(&self.contacts).warned;
        if error.kind == ErrorKind::Unreachable
            && warned.is_none_or(|warned| warned.elapsed() >= WARNING_INTERVAL)
        {
            *warned = Some(Instant::now());
            tracing::warn!(client = self.settings.client_id, "trying again: {error}");
        } else {
            tracing::debug!(client = self.settings.client_id, "trying again: {error}");
        }
    }

    /// Every known broker and then the bootstrap servers, beginning with the favourite.
    fn candidates(&self) -> Vec<Address> {
        let mut all = self.metadata().addresses();
        let is_needed = all.is_empty() || self.settings.bootstraps_again;
        let others =
            self.settings.bootstrap.iter().filter(|server| is_needed && !all.contains(server));
        all.extend(Vec::from_iter(others.cloned()));
        let favourite = &lock(&self.contacts).favourite;
        let first = all.iter().position(|address| Some(address) == favourite.as_ref());
        all.rotate_left(first.unwrap_or(0));
        all
    }

    /// Makes the next question go to another broker. One that is cut off from the others goes on giving its
    /// old metadata.
    pub fn ask_another_next(&self) {
        let next = self.candidates().into_iter().nth(1);
        lock(&self.contacts).favourite = next;
    }

    /// Asks one broker after another, until one gives an answer that passes `check`.
    pub async fn ask_any<R: Api + Clone>(
        &self,
        request: R,
        check: impl Fn(&R::Response) -> Result<()>,
    ) -> Result<R::Response> {
        let (mut candidates, mut asked) = (self.candidates().into_iter(), FuturesUnordered::new());
        let mut failure = Error::unreachable("bootstrap.servers has no address");
        loop {
            match candidates.next() {
                Some(address) => {
                    let answer = self.link(&address, Lane::Control).ask(request.clone());
                    asked.push(answer.map(|answer| (address, answer)));
                }
                None if asked.is_empty() => return Err(failure),
                None => {}
            }
            let Ok(Some((address, answer))) = timeout(NEXT_BROKER_AFTER, asked.next()).await else {
                continue;
            };
            match answer.and_then(|answer| check(&answer).map(|()| answer)) {
                Ok(answer) => {
                    lock(&self.contacts).favourite = Some(address);
                    return Ok(answer);
                }
                Err(error) => failure = error,
            }
        }
    }

    /// Brings the metadata of `topics` up to date. Calls that overlap share a request, but only one that was
    /// sent after they began.
    pub async fn refresh(&self, mut topics: BTreeSet<Arc<str>>) -> Result<()> {
        let refreshes_before = self.metadata().refreshes;
        let _only_one = self.refreshing.lock().await;
        topics.retain(|topic| !self.metadata().is_newer_than(topic, refreshes_before));
        if topics.is_empty() {
            return Ok(());
        }
        self.metadata().refreshes += 1;
        let named =
            topics.iter().map(|it| MetadataRequestTopic::default().with_name(Some(text(it))));
        // A deleted changelog must stay missing, rather than come back with the broker's defaults.
        let request = MetadataRequest::default()
            .with_topics(Some(named.collect()))
            .with_allow_auto_topic_creation(false);
        let check = |answer: &MetadataResponse| match answer.error_code {
            0 if !answer.brokers.is_empty() => Ok(()),
            0 => Err(Error::unreachable("the cluster names no broker that is up")),
            // This is how a broker or a proxy sends its clients to the bootstrap servers (KIP-1102).
            _ => Err(Error::unreachable("a broker has no metadata to give")),
        };
        let answer = self.ask_any(request, check).await?;
        self.metadata().update(answer);
        Ok(())
    }

    /// Sends one request to a coordinator. `check` finds the error in its response.
    pub async fn ask_coordinator<R: Api>(
        &self,
        coordinator: &Coordinator,
        (request, versions): (R, Versions),
        check: impl FnOnce(&R::Response) -> Result<()>,
    ) -> Result<R::Response> {
        let link = self.link(&self.find(coordinator).await?, Lane::Control);
        let answer = link.ask_in(request, versions).await;
        let answer = answer.and_then(|answer| check(&answer).map(|()| answer));
        let may_have_moved = |error: &Error| {
            use ResponseError::{CoordinatorNotAvailable, NotCoordinator};
            matches!(error.refusal(), None | Some(NotCoordinator | CoordinatorNotAvailable))
        };
        if answer.as_ref().is_err_and(may_have_moved) {
            lock(&self.contacts).coordinators.remove(coordinator);
            self.ask_another_next();
        }
        answer
    }

    async fn find(&self, coordinator: &Coordinator) -> Result<Address> {
        if let Some(address) = lock(&self.contacts).coordinators.get(coordinator) {
            return Ok(address.clone());
        }
        let (key_type, key) = match coordinator {
            Coordinator::Group(group) => (0, group),
            Coordinator::Transaction(id) => (1, id),
        };
        let request = FindCoordinatorRequest::default().with_key_type(key_type).with_key(text(key));
        let found = self.ask_any(request, |_| Ok(())).await?;
        Error::check(found.error_code).inspect_err(|_| self.ask_another_next())?;
        let address = Address::advertised(&found.host, found.port);
        let address = address.ok_or(ResponseError::CoordinatorNotAvailable)?;
        lock(&self.contacts).coordinators.insert(coordinator.clone(), address.clone());
        Ok(address)
    }

    /// Repeats `attempt` after errors that are safe to retry, for as long as `patience`. The time does not count
    /// while a first attempt waits its turn behind others that succeed, as when a thousand tasks start at once.
    pub async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        patience: Duration,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        let (failure, mut backoff) = (Mutex::new(None), self.settings.backoff);
        let mut attempts = std::pin::pin!(async {
            loop {
                match attempt().await {
                    Err(error) if error.is_retriable() => {
                        self.log_retry(&error);
                        *lock(&failure) = Some(error);
                    }
                    outcome => return outcome,
                }
                sleep(backoff.next_pause()).await;
            }
        });
        loop {
            let successes = || lock(&self.contacts).successes;
            let before = successes();
            if let Ok(outcome) = timeout(patience, &mut attempts).await {
                lock(&self.contacts).successes += u64::from(outcome.is_ok());
                return outcome;
            }
            if successes() == before || lock(&failure).is_some() {
                break;
            }
        }
        // The broker that was waited for may be gone without a word.
        lock(&self.contacts).coordinators.clear();
        self.metadata().forget_leaders();
        self.ask_another_next();
        let silence = || Error::unreachable(format_args!("no answer came within {patience:?}"));
        Err(lock(&failure).take().unwrap_or_else(silence))
    }
}
