//! The partition of a key, as Java's producer chooses it.

/// The partition, out of `partitions`, to which Java's producer sends an encoded key.
///
/// # Panics
/// If `partitions` is zero.
pub fn partition_for_key(key: &[u8], partitions: u32) -> u32 {
    hash_key(key) % partitions
}

/// What [`partition_for_key`] divides by the partition count.
#[inline]
pub fn hash_key(key: &[u8]) -> u32 {
    murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff
}
