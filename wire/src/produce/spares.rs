//! The buffers of acknowledged batches, kept for the next ones.
//!
//! The system's allocator hands large freed buffers back to the kernel, and each page of a new one then costs a
//! fault: a third of a busy producer's CPU time.

use bytes::Bytes;

/// The allocator reuses smaller buffers by itself.
const SMALLEST: usize = 32 << 10;

pub(super) struct Spares {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
    most_bytes: usize,
}

impl Spares {
    pub fn new(most_bytes: usize) -> Self {
        Self { buffers: Vec::new(), bytes: 0, most_bytes }
    }

    pub fn memory(&self) -> usize {
        self.bytes
    }

    /// Keeps the buffer of `batch`, unless it is small, still in use, or one too many.
    pub fn keep(&mut self, batch: Bytes) {
        let Ok(buffer) = batch.try_into_mut().map(Vec::from) else { return };
        if (SMALLEST..=self.most_bytes - self.bytes).contains(&buffer.capacity()) {
            self.bytes += buffer.capacity();
            self.buffers.push(buffer);
        }
    }

    /// A buffer for a batch of about `bytes`, which it need not hold all of.
    pub fn take(&mut self, bytes: usize) -> Vec<u8> {
        let spare = if bytes < SMALLEST { None } else { self.buffers.pop() }.unwrap_or_default();
        self.bytes -= spare.capacity();
        if spare.capacity() <= 4 * bytes { spare } else { Vec::new() }
    }
}

#[test]
fn large_buffers_are_used_again_up_to_the_limit() {
    let (mut spares, large) = (Spares::new(5 * SMALLEST), || Bytes::from(vec![0; 2 * SMALLEST]));
    let in_use = large();
    spares.keep(in_use.clone());
    spares.keep(vec![0; SMALLEST - 1].into());
    assert_eq!(spares.memory(), 0);
    (0..3).for_each(|_| spares.keep(large()));
    assert_eq!(spares.memory(), 4 * SMALLEST);
    let taken = [100, SMALLEST, SMALLEST, SMALLEST].map(|bytes| spares.take(bytes).capacity());
    assert_eq!((taken, spares.memory()), ([0, 2 * SMALLEST, 2 * SMALLEST, 0], 0));
}
