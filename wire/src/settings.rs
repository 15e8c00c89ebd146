//! The settings that every client has: where the brokers are, how to log in, and how long to wait.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use millbeck_core::Backoff;

/// A broker's host and port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl Address {
    const DEFAULT_PORT: u16 = 9092;

    /// Reads `bootstrap.servers` as librdkafka does: an entry may have a scheme and may lack its port or its
    /// host. An entry whose port is not a number is left out.
    pub fn list(servers: &str) -> Vec<Self> {
        let entries = servers.split([',', ' ']).filter(|entry| !entry.is_empty());
        entries.filter_map(Self::parse).collect()
    }

    fn parse(entry: &str) -> Option<Self> {
        let entry = entry.split_once("://").map_or(entry, |(_, rest)| rest).split('/').next()?;
        let (host, port) = match entry.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                (host, port.parse().ok()?)
            }
            _ => (entry, Self::DEFAULT_PORT),
        };
        let host = host.trim_matches(['[', ']']);
        Some(Self { host: if host.is_empty() { "localhost" } else { host }.into(), port })
    }

    /// An address that a broker has given. `None` if its port is not one.
    pub(crate) fn advertised(host: &str, port: i32) -> Option<Self> {
        Some(Self { host: host.into(), port: port.try_into().ok()? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Gives a valid OAuth token, each time that a connection logs in.
pub type TokenSource = Arc<dyn Fn() -> BoxFuture<'static, anyhow::Result<String>> + Send + Sync>;

/// The hash function of a SCRAM mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScramHash {
    /// `SCRAM-SHA-256`.
    Sha256,
    /// `SCRAM-SHA-512`.
    Sha512,
}

/// A SASL mechanism with its credentials.
#[derive(Clone)]
#[expect(missing_docs, reason = "the fields' names say it all")]
pub enum Login {
    Plain { username: String, password: String },
    Scram { hash: ScramHash, username: String, password: String },
    OAuthBearer { tokens: TokenSource, extensions: Vec<(String, String)> },
}

/// Whether a reader sees the records of open and aborted transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// It sees them.
    ReadUncommitted = 0,
    /// It stops before an open transaction, and skips an aborted one.
    ReadCommitted = 1,
}

/// How a client reaches the brokers.
#[derive(Clone)]
pub struct Settings {
    /// The brokers to ask first.
    pub bootstrap: Vec<Address>,
    /// Whether they are asked again, once the client has learned of brokers (KIP-899).
    pub bootstraps_again: bool,
    /// The name that the brokers' logs and quotas know the client by.
    pub client_id: String,
    /// `None` for no SASL.
    pub login: Option<Login>,
    /// How long a response may take, besides the time that a broker is asked to wait or throttles for.
    pub request_timeout: Duration,
    /// How long it may take to connect and log in.
    pub connect_timeout: Duration,
    /// After this long without a request, a connection is closed.
    pub idle_timeout: Duration,
    /// The pauses between attempts at a request.
    pub backoff: Backoff,
    /// The most bytes that a fetched record batch may have, before and after it is decompressed.
    pub max_batch_bytes: usize,
}

impl Settings {
    /// The default of [`max_batch_bytes`](Self::max_batch_bytes).
    pub const MAX_BATCH_BYTES: usize = 128 << 20;

    /// The defaults, with no login.
    pub fn new(bootstrap_servers: &str, client_id: &str) -> Self {
        Self {
            bootstrap: Address::list(bootstrap_servers),
            bootstraps_again: true,
            client_id: client_id.into(),
            login: None,
            request_timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(10),
            // Less than the ten minutes after which a broker closes it, perhaps just as a request is sent.
            idle_timeout: Duration::from_secs(540),
            backoff: Backoff::new(Duration::from_millis(2), Duration::from_secs(1)),
            max_batch_bytes: Self::MAX_BATCH_BYTES,
        }
    }
}

millbeck_core::debug_by_name!(Login);
millbeck_core::debug_by_name!(Settings);

#[test]
fn bootstrap_servers_are_read_as_librdkafka_reads_them() {
    let servers = "a:1, SASL_SSL://b.example:2/,c,[::1]:4 [::2],::3,:7,d:port,";
    let listed = Vec::from_iter(Address::list(servers).iter().map(Address::to_string));
    let expected = ["a:1", "b.example:2", "c:9092", "::1:4", "::2:9092", "::3:9092", "localhost:7"];
    assert_eq!(listed, expected);
}
