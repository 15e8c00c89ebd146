//! Divides `memory.budget.bytes` among an instance's buffers, in thirty-seconds. Each part is divided again
//! among the tasks or partitions that use it.

use crate::cluster::Purpose;

/// An instance's memory budget, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MemoryBudget(pub usize);

impl MemoryBudget {
    pub const DEFAULT: Self = Self(256 << 20);
    pub const LEAST: Self = Self(1 << 20);

    fn parts(self, thirty_seconds: usize) -> usize {
        self.0 / 32 * thirty_seconds
    }

    /// Store writes that are not on disk yet.
    pub fn layers(self) -> usize {
        self.parts(15)
    }

    /// The extra room for rows that record caches release into the stores at a commit, while `layers` bytes
    /// of earlier writes are still in memory.
    pub fn for_releases(layers: usize) -> usize {
        layers / 5
    }

    /// redb's cache.
    pub fn cache(self) -> usize {
        self.parts(3)
    }

    /// Input records, from the socket to the task that processes them.
    fn input(self) -> usize {
        self.parts(4)
    }

    /// Prefetched records of each of the two consumers that fill stores: the tasks' and the global stores'.
    fn restore(self) -> usize {
        self.parts(1)
    }

    /// Prefetched records of the control topic, through which instances coordinate. They are consumed as
    /// they arrive, so no part of the budget is reserved for them.
    fn control(self) -> usize {
        self.parts(1)
    }

    /// The part of the consumer with this purpose.
    pub fn consumer(self, purpose: Purpose) -> usize {
        match purpose {
            Purpose::Input { .. } => self.input(),
            Purpose::Restore | Purpose::Global => self.restore(),
            Purpose::Control => self.control(),
        }
    }

    /// Output that tasks hold while the committer, which owns the producer, is busy.
    pub fn held_output(self) -> usize {
        self.parts(2)
    }

    /// The producer's queue.
    pub fn producer(self) -> usize {
        self.parts(3)
    }
}

#[cfg(test)]
mod tests {
    use super::MemoryBudget;

    #[test]
    fn the_parts_add_up_to_the_whole() {
        let it = MemoryBudget::DEFAULT;
        let reading = it.input() + 2 * it.restore();
        let stores = it.layers() + MemoryBudget::for_releases(it.layers()) + it.cache();
        assert_eq!(stores + reading + it.held_output() + it.producer(), it.0);
    }
}
