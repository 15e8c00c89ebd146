//! The clients' error type. Its kind says whether a request may be sent again.

use std::fmt;

use kafka_protocol::ResponseError;
use millbeck_core::TopicPartition;

/// The result of a client's call.
pub type Result<T> = std::result::Result<T, Error>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A broker answered with this error code.
    Refused(i16),
    /// No broker could be reached, or the answer to a request that is safe to repeat was lost.
    Unreachable,
    /// A request got no answer, and may still be carried out. Repeating it is not safe.
    InDoubt,
    /// The client has given up: its time is over, its topic has been replaced, or it has been closed.
    GaveUp,
    /// The committer is no longer the group member that it claimed to be.
    Evicted,
    /// The group is rebalancing, and takes no offsets until that is over.
    Rebalancing,
    /// The log no longer has the records before the position that is read from.
    Truncated,
    /// A record batch is damaged, or in a format that cannot be read.
    BadBatch,
    /// A record batch is larger than the limit, once it is decompressed.
    BatchTooLarge,
}

/// What went wrong, and where.
#[derive(Clone, Debug)]
pub struct Error {
    /// What kind of thing went wrong.
    pub kind: ErrorKind,
    /// The cause in words. It can be empty beside a broker's error code.
    pub detail: String,
    /// The partition concerned.
    pub partition: Option<TopicPartition>,
    /// The offset in `partition`.
    pub offset: Option<i64>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, detail: impl fmt::Display) -> Self {
        Self { kind, detail: format!("{detail:#}"), partition: None, offset: None }
    }

    pub(crate) fn unreachable(detail: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unreachable, detail)
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::GaveUp, "the client has been closed")
    }

    /// Fails unless a response's error `code` is 0.
    pub(crate) fn check(code: i16) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(Self::new(ErrorKind::Refused(code), "")) }
    }

    pub(crate) fn on(self, partition: &TopicPartition) -> Self {
        Self { partition: Some(partition.clone()), ..self }
    }

    /// The broker's error, if it gave one.
    pub(crate) fn refusal(&self) -> Option<ResponseError> {
        let ErrorKind::Refused(code) = self.kind else { return None };
        ResponseError::try_from_code(code)
    }

    /// Whether the same request is safe to send again, and may then succeed.
    pub(crate) fn is_retriable(&self) -> bool {
        match self.refusal() {
            Some(ResponseError::CorruptMessage) => false,
            Some(ResponseError::ConcurrentTransactions | ResponseError::BrokerNotAvailable) => true,
            Some(refusal) => refusal.is_retriable(),
            None => matches!(self.kind, ErrorKind::Unreachable | ErrorKind::Rebalancing),
        }
    }
}

impl From<ResponseError> for Error {
    fn from(refusal: ResponseError) -> Self {
        Self::new(ErrorKind::Refused(refusal.code()), "")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.refusal() {
            Some(refusal) if self.detail.is_empty() => write!(f, "{refusal}"),
            Some(refusal) => write!(f, "{refusal}: {}", self.detail),
            None => f.write_str(&self.detail),
        }
    }
}

impl std::error::Error for Error {}
