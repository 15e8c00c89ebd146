//! Notices when librdkafka has repeated a request that ends a transaction or adds offsets to it.
//!
//! librdkafka sends these again, under the same producer epoch, if their connection fails or they time out (see
//! `rd_kafka_txn_handle_EndTxn`). The first copy may only be delayed. It would then commit half of a later
//! transaction, or put old offsets into it. So such a producer must be replaced, which fences that copy.
//!
//! librdkafka reports repeats nowhere but in its `protocol` log, so this counts the requests and responses there.

use std::sync::atomic::{AtomicU64, Ordering};

/// The value of librdkafka's `debug` that logs each request and response.
pub(super) const DEBUG_CONTEXT: &str = "protocol";
const REQUESTS: [&str; 2] = ["EndTxn", "TxnOffsetCommit"];

#[derive(Default)]
pub(super) struct Unanswered {
    sent: AtomicU64,
    answered: AtomicU64,
}

impl Unanswered {
    pub fn note_log_line(&self, facility: &str, line: &str) {
        let (count, verb, noun) = match facility {
            "SEND" => (&self.sent, ": Sent ", "Request ("),
            "RECV" => (&self.answered, ": Received ", "Response ("),
            _ => return,
        };
        let name = line.rsplit_once(verb).and_then(|(_, rest)| rest.split_once(noun));
        if name.is_some_and(|(name, _)| REQUESTS.contains(&name)) {
            count.fetch_add(1, Ordering::SeqCst);
        }
    }

    /// The number of these requests so far, provided that each has had its response.
    pub fn all_answered(&self) -> Option<u64> {
        let answered = self.answered.load(Ordering::SeqCst);
        (self.sent.load(Ordering::SeqCst) == answered).then_some(answered)
    }
}
