//! Converts librdkafka's errors into Millbeck's, and so decides which of them are worth another try.

use millbeck_core::{Error, ErrorKind};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use crate::cluster::is_transient;

pub(in crate::clients) const CHECK_THE_BROKERS: &str =
    "If this lasts, check the brokers, bootstrap.servers and the security settings";
pub(in crate::clients) const MEND_THE_BATCH: &str = "The batch there is damaged or in an unknown format: repair it, or move the group's offset past it";

/// The error for a librdkafka code, worded as "cannot {doing}". The kinds `Fenced` and `Unavailable` are
/// transient (see `cluster::is_transient`), so work is retried from the last commit. A code that is not
/// listed here gives `Unavailable`.
pub(in crate::clients) fn from_code(doing: &str, code: Code, detail: &str) -> Error {
    let (kind, advice) = match code {
        Code::TopicAuthorizationFailed
        | Code::GroupAuthorizationFailed
        | Code::ClusterAuthorizationFailed
        | Code::TransactionalIdAuthorizationFailed => {
            (ErrorKind::Config, "Grant the application's principal this right")
        }
        Code::InvalidTransactionTimeout => (
            ErrorKind::Config,
            "Keep transaction.timeout.ms within the broker's transaction.max.timeout.ms",
        ),
        Code::InvalidSessionTimeout => (
            ErrorKind::Config,
            "Keep session.timeout.ms within the broker's group.min and max.session.timeout.ms",
        ),
        Code::FencedInstanceId => {
            (ErrorKind::Config, "Give each instance its own group.instance.id")
        }
        Code::InvalidGroupId | Code::GroupMaxSizeReached => (
            ErrorKind::Config,
            "Check application.id, and the number of instances against the broker's group.max.size",
        ),
        Code::OffsetMetadataTooLarge | Code::InvalidCommitOffsetSize => (
            ErrorKind::Config,
            "Raise the broker's offset.metadata.max.bytes, or max.message.bytes of __consumer_offsets",
        ),
        Code::InvalidReplicationFactor => {
            (ErrorKind::Config, "Keep replication.factor within the number of brokers")
        }
        Code::InvalidConfig
        | Code::InvalidPartitions
        | Code::PolicyViolation
        | Code::InvalidTopic => (
            ErrorKind::Config,
            "Check the `topic.` settings and the stores' changelog settings against the broker's rules",
        ),
        Code::UnsupportedVersion | Code::UnsupportedFeature | Code::UnsupportedForMessageFormat => {
            (ErrorKind::Config, "Use a newer broker")
        }
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => (
            ErrorKind::Produce,
            "Raise the topic's max.message.bytes, or write smaller records and lower producer.batch.size",
        ),
        Code::InvalidRecord => {
            (ErrorKind::Produce, "Check the record's key against the topic's settings")
        }
        Code::InvalidTimestamp => (
            ErrorKind::Produce,
            "Keep the timestamps that processors set within the topic's message.timestamp.after.max.ms \
             and message.timestamp.before.max.ms, or raise those",
        ),
        Code::BadMessage | Code::BadCompression | Code::NotImplemented => {
            (ErrorKind::Topic, MEND_THE_BATCH)
        }
        Code::UnknownMemberId
        | Code::IllegalGeneration
        | Code::AssignmentLost
        | Code::Fenced
        | Code::ProducerFenced => (
            ErrorKind::Fenced,
            "If this repeats, raise session.timeout.ms or transaction.timeout.ms",
        ),
        _ => (ErrorKind::Unavailable, CHECK_THE_BROKERS),
    };
    let cause = if detail.is_empty() { code.to_string() } else { format!("{code}: {detail}") };
    Error::new(kind, format!("cannot {doing}")).caused_by(anyhow::Error::msg(cause)).advise(advice)
}

/// Adds the usual causes to a failure to fetch the committed offsets.
pub(in crate::clients) fn of_committed(error: Error) -> Error {
    if !is_transient(&error) {
        return error;
    }
    error.advise("Their coordinator is down, or a stopped instance's transaction holds them until its transaction.timeout.ms")
}

pub(super) fn from_kafka(doing: &str, error: &KafkaError) -> Error {
    match error {
        KafkaError::Transaction(error) => from_code(doing, error.code(), &error.string()),
        // This error's `Display` would include the setting's value, which may be a secret.
        KafkaError::ClientConfig(_, reason, key, _) => {
            Error::new(ErrorKind::Config, format!("cannot {doing}: {key}: {reason}"))
        }
        KafkaError::ClientCreation(reason) => {
            Error::new(ErrorKind::Config, format!("cannot {doing}: {reason}"))
        }
        KafkaError::AdminOp(code) => from_code(doing, *code, ""),
        other => match other.rdkafka_error_code() {
            Some(code) => from_code(doing, code, ""),
            None => from_code(doing, Code::Fail, &other.to_string()),
        },
    }
}

#[test]
fn what_another_try_cannot_mend_is_fatal_and_a_failover_is_not() {
    let passes = |code| is_transient(&from_code("commit", code, ""));
    let refusals = [
        Code::InvalidGroupId,
        Code::GroupMaxSizeReached,
        Code::OffsetMetadataTooLarge,
        Code::InvalidCommitOffsetSize,
    ];
    assert_eq!(refusals.map(passes), [false; 4]);
    let failovers =
        [Code::NotLeaderForPartition, Code::NotCoordinator, Code::NotEnoughReplicas, Code::Fenced];
    assert_eq!(failovers.map(passes), [true; 4]);
}
