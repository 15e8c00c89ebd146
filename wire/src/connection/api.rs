//! The requests that the clients send, the versions of each that they speak, and the decoding of responses.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request, StrBytes};

pub(crate) type Versions = RangeInclusive<i16>;

/// The most entries that a list in a response may have.
const LONGEST_LIST: usize = 250_000;

/// A request, with what a connection must know of it.
pub(crate) trait Api: Request<Response: Send> + Send + 'static {
    const NAME: &str;
    /// The newest of these that the broker has is used.
    const SPOKEN: Versions;
    /// Whether the request may be sent again after its answer was lost. If the first copy is only delayed,
    /// it is then carried out later, after requests that were sent since.
    const IS_REPEATABLE: bool;

    /// For how many milliseconds the broker wants no more requests, because of a quota (KIP-219).
    fn throttle_ms(_response: &Self::Response) -> i32 {
        0
    }

    /// Leaves out what a request of this `version` cannot say.
    fn fit(&mut self, _version: i16) {}

    /// For how long the request asks the broker to hold its answer back.
    fn wait(&self) -> Duration {
        Duration::ZERO
    }
}

macro_rules! api {
    ($request:ident, $versions:expr, repeatable: $repeatable:literal, unthrottled) => {
        impl Api for $request {
            const NAME: &str = stringify!($request);
            const SPOKEN: Versions = $versions;
            const IS_REPEATABLE: bool = $repeatable;
        }
    };
    ($request:ident, $versions:expr, repeatable: $repeatable:literal $(, $method:item)*) => {
        impl Api for $request {
            const NAME: &str = stringify!($request);
            const SPOKEN: Versions = $versions;
            const IS_REPEATABLE: bool = $repeatable;

            fn throttle_ms(response: &Self::Response) -> i32 {
                response.throttle_time_ms
            }

            $($method)*
        }
    };
}

api!(SaslHandshakeRequest, 1..=1, repeatable: true, unthrottled);
api!(SaslAuthenticateRequest, 0..=2, repeatable: true, unthrottled);
api!(ApiVersionsRequest, 0..=3, repeatable: true);
api!(MetadataRequest, 4..=13, repeatable: true);
api!(FindCoordinatorRequest, 1..=3, repeatable: true);
api!(ListOffsetsRequest, 2..=7, repeatable: true);
api!(OffsetForLeaderEpochRequest, 2..=4, repeatable: true);
api!(OffsetFetchRequest, 2..=7, repeatable: true,
    fn fit(&mut self, version: i16) {
        self.require_stable &= version >= 7;
    }
);
api!(FetchRequest, 4..=16, repeatable: true,
    fn fit(&mut self, version: i16) {
        let partitions = self.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.filter(|_| version < 12).for_each(|it| it.last_fetched_epoch = -1);
    },
    fn wait(&self) -> Duration {
        Duration::from_millis(self.max_wait_ms.unsigned_abs().into())
    }
);
// The versions of `Produce`, `TxnOffsetCommit` and `EndTxn` end where the first transaction protocol does. A newer
// one would select the second protocol, so the producer asks for that by itself.
//
// A broker knows a repeated batch by its sequence number.
api!(ProduceRequest, 3..=11, repeatable: true);
// These have no such number, so a late copy would act on a later transaction or overwrite a later commit.
api!(InitProducerIdRequest, 0..=4, repeatable: false);
api!(AddPartitionsToTxnRequest, 0..=3, repeatable: false);
api!(AddOffsetsToTxnRequest, 0..=3, repeatable: false);
api!(TxnOffsetCommitRequest, 3..=3, repeatable: false);
api!(EndTxnRequest, 0..=3, repeatable: false);
api!(OffsetCommitRequest, 2..=8, repeatable: false,
    fn fit(&mut self, version: i16) {
        self.group_instance_id.take_if(|_| version < 7);
    }
);

/// A name or an id, as a request holds it.
pub(crate) fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

/// Groups the neighbouring entries of one topic, as requests list them.
pub(crate) fn by_topic<'a, T>(
    entries: impl IntoIterator<Item = (&'a Arc<str>, T)>,
) -> impl Iterator<Item = (TopicName, Vec<T>)> {
    let mut topics: Vec<(TopicName, Vec<T>)> = Vec::new();
    for (topic, entry) in entries {
        match topics.last_mut().filter(|(last, _)| last.as_str() == &**topic) {
            Some((_, entries)) => entries.push(entry),
            None => topics.push((text(topic), vec![entry])),
        }
    }
    topics.into_iter()
}

/// Decodes the response to the request that was sent with this version and correlation id.
pub(crate) fn decode<R: Api>(frame: Bytes, version: i16, correlation: i32) -> Result<R::Response> {
    let mut frame = Frame(frame);
    let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version))?;
    ensure!(header.correlation_id == correlation, "it belongs to another request");
    R::Response::decode(&mut frame, version)
}

/// A response's bytes. The decoder allocates a list at the length that the response claims, if that is
/// within `remaining`. So this understates `remaining`, which bounds what a damaged length can cost.
struct Frame(Bytes);

impl Buf for Frame {
    fn remaining(&self) -> usize {
        self.0.len().min(LONGEST_LIST)
    }

    fn chunk(&self) -> &[u8] {
        &self.0[..self.remaining()]
    }

    fn advance(&mut self, count: usize) {
        self.0.advance(count);
    }
}

impl ByteBuf for Frame {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.0.peek_bytes(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.0.get_bytes(size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        self.0.try_get_bytes(size)
    }
}
