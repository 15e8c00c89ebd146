//! Derives fetch, queue and batch sizes from a consumer's memory allowance and its number of partitions.

use crate::cluster::Purpose;
use crate::config::Config;

/// What librdkafka allocates for a fetched record, besides its bytes.
pub(super) const FETCHED_OVERHEAD: usize = 400;
/// The smallest fetch size that librdkafka accepts.
pub(super) const LEAST_FETCH: usize = 1000;
/// This many partitions can each have a whole fetch in one response.
const FETCHES_IN_RESPONSE: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Shares {
    /// The consumer's part of the instance's memory budget, in bytes.
    pub allowance: usize,
    /// One partition's part of the allowance.
    share: usize,
    /// Whether one partition's fetch may exceed `share`, while other partitions wait for their turns.
    borrows: bool,
}

impl Shares {
    pub fn new(config: &Config, purpose: Purpose, partitions: usize) -> Self {
        let allowance = config.budget.consumer(purpose);
        let borrows = purpose == Purpose::Input { abreast: false };
        Self { allowance, share: allowance / partitions.max(FETCHES_IN_RESPONSE), borrows }
    }

    /// The limit on one fetch response, in bytes on the wire. It is a twelfth of the allowance, because
    /// tiny records take twelve times as much memory once parsed, and compressed ones can too.
    pub fn response(self) -> usize {
        (self.allowance / 12).clamp(LEAST_FETCH, 16 << 20)
    }

    /// The limit on one partition's part of a response. A small limit is slow: if the producers' batches
    /// exceed it, the broker returns data for only one partition at a time.
    pub fn fetch(self) -> usize {
        let most = (self.response() / FETCHES_IN_RESPONSE).clamp(LEAST_FETCH, 1 << 20);
        if self.borrows { most } else { (self.share / 12).max(16 << 10).min(most) }
    }

    /// librdkafka stops fetching a partition that has this many bytes of values queued.
    pub fn queued_bytes(self) -> usize {
        (self.share / 12).clamp(1 << 10, 1 << 20)
    }

    /// librdkafka also stops fetching a partition that has this many records queued.
    pub fn queued_records(self) -> usize {
        (self.queued_bytes() >> 8).max(1)
    }

    /// The most bytes in one batch for a reader. A single record can exceed this.
    pub fn batch(self) -> usize {
        (self.share / 16).clamp(1, 1 << 20)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fetches_shrink_with_the_partitions_only_if_those_are_read_abreast() {
        let config = Config::builder("app").bootstrap_servers("unused").build().unwrap();
        let kilobytes = |abreast| {
            [4, 40, 400].map(|n| Shares::new(&config, Purpose::Input { abreast }, n).fetch() >> 10)
        };
        assert_eq!([kilobytes(false), kilobytes(true)], [[682; 3], [682, 68, 16]]);
    }
}
