//! Converts the errors of Millbeck's own Kafka client. A broker's error code means the same as through librdkafka.

use millbeck_core::{Error, ErrorKind};
use millbeck_wire::ErrorKind as Kind;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::types::RDKafkaRespErr;

use crate::clients::kafka::errors::{CHECK_THE_BROKERS, MEND_THE_BATCH, from_code};

/// Gives the conversion, whose errors are worded as "cannot {doing}".
pub(super) fn from_wire(doing: &'static str) -> impl Fn(millbeck_wire::Error) -> Error {
    move |cause| {
        let plain = |kind, advice| {
            let cause = anyhow::Error::msg(cause.to_string());
            Error::new(kind, format!("cannot {doing}")).caused_by(cause).advise(advice)
        };
        let mut error = match cause.kind {
            Kind::Refused(number) => {
                match RDKafkaRespErr::try_from(i32::from(number)).map(Code::from) {
                    Ok(Code::OffsetOutOfRange) => {
                        Error::new(ErrorKind::Unavailable, "an offset is out of range")
                    }
                    Ok(Code::InvalidProducerEpoch) => {
                        from_code(doing, Code::ProducerFenced, &cause.detail)
                    }
                    Ok(code) => from_code(doing, code, &cause.detail),
                    Err(_) => plain(ErrorKind::Unavailable, CHECK_THE_BROKERS),
                }
            }
            Kind::Unreachable | Kind::InDoubt | Kind::GaveUp => {
                plain(ErrorKind::Unavailable, CHECK_THE_BROKERS)
            }
            Kind::Evicted | Kind::Rebalancing => from_code(doing, Code::Fenced, &cause.detail),
            Kind::Truncated => plain(ErrorKind::Unavailable, "Look for an unclean leader election"),
            Kind::BadBatch => plain(ErrorKind::Topic, MEND_THE_BATCH),
            Kind::BatchTooLarge => {
                plain(ErrorKind::Config, "If the memory can be spared, raise fetch.max.batch.bytes")
            }
        };
        if let Some(partition) = &cause.partition {
            error = error.on_partition(partition);
        }
        cause.offset.into_iter().fold(error, Error::at_offset)
    }
}
