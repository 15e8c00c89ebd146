//! Kafka's four compression codecs, in the framing that Java's client gives each.

use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use zstd::zstd_safe::{DCtx, ResetDirective};

use super::cursor::Cursor;
use super::{damaged, too_large};
use crate::error::Result;

/// Java frames Snappy as the xerial library does: these bytes, two version numbers, and then blocks, each
/// behind its length. librdkafka writes one bare block.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSIONS: [u8; 8] = [0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// No Snappy block grows by more than this factor.
const SNAPPY_MOST_GROWTH: usize = 32;
/// An `Inflater` keeps a buffer of up to this size for the next batch.
const KEPT_BYTES: usize = 4 << 20;

/// A codec. Its number is the one in a batch's attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the values of `compression.type`")]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    /// Every codec with its name, in the order of their numbers.
    pub const ALL: [(&str, Self); 5] = [
        ("none", Self::None),
        ("gzip", Self::Gzip),
        ("snappy", Self::Snappy),
        ("lz4", Self::Lz4),
        ("zstd", Self::Zstd),
    ];

    /// The codec that `compression.type` calls so, in any case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|it| it.1)
    }
}

/// Compresses one batch after another.
pub struct Compressor {
    codec: Compression,
    zstd: Option<zstd::bulk::Compressor<'static>>,
}

impl Compressor {
    /// A compressor at the codec's default level.
    pub fn new(codec: Compression) -> Self {
        Self { codec, zstd: None }
    }

    /// Compresses `bytes` from the index `start` on, and tells with which codec.
    pub(super) fn compress_from(
        &mut self,
        bytes: Vec<u8>,
        start: usize,
    ) -> Result<(Vec<u8>, Compression)> {
        if self.codec == Compression::None {
            return Ok((bytes, self.codec));
        }
        let mut packed = Vec::with_capacity(start + bytes.len() / 2);
        packed.extend_from_slice(&bytes[..start]);
        self.append(&bytes[start..], &mut packed).map_err(damaged)?;
        Ok((packed, self.codec))
    }

    fn append(&mut self, plain: &[u8], packed: &mut Vec<u8>) -> io::Result<()> {
        match self.codec {
            Compression::None => packed.extend_from_slice(plain),
            Compression::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(packed, Default::default());
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Compression::Snappy => {
                packed.extend([XERIAL_MAGIC, &XERIAL_VERSIONS].concat());
                let mut encoder = snap::raw::Encoder::new();
                for block in plain.chunks(XERIAL_BLOCK_BYTES) {
                    let block = encoder.compress_vec(block)?;
                    packed.extend((block.len() as u32).to_be_bytes());
                    packed.extend(block);
                }
            }
            Compression::Lz4 => {
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(frame, packed);
                encoder.write_all(plain)?;
                encoder.finish()?;
            }
            Compression::Zstd => packed.extend(self.zstd.get_or_insert_default().compress(plain)?),
        }
        Ok(())
    }
}

/// Decompresses one batch after another into one buffer, and refuses a batch that exceeds a limit.
pub struct Inflater {
    limit: usize,
    plain: Vec<u8>,
    zstd: Option<DCtx<'static>>,
}

impl Inflater {
    /// An inflater for batches of up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit, plain: Vec::new(), zstd: None }
    }

    /// Frees the memory that an unusually large batch took.
    pub(crate) fn shrink(&mut self) {
        if self.plain.capacity() > KEPT_BYTES {
            *self = Self::new(self.limit);
        }
    }

    /// Decompresses `packed` by the codec with this number.
    pub(super) fn inflate<'a>(&'a mut self, codec: i16, packed: &'a [u8]) -> Result<&'a [u8]> {
        let Some(&(name, codec)) = Compression::ALL.get(codec as usize) else {
            return Err(damaged(format_args!("a record batch has the unknown codec {codec}")));
        };
        let (plain, limit) = (&mut self.plain, self.limit);
        plain.clear();
        let mut read = |decoder: &mut dyn Read| {
            decoder.take(limit as u64 + 1).read_to_end(plain).map(|length| length <= limit)
        };
        let fits = match codec {
            Compression::None if packed.len() <= limit => return Ok(packed),
            Compression::None => Ok(false),
            Compression::Gzip => read(&mut flate2::bufread::MultiGzDecoder::new(packed)),
            Compression::Snappy => inflate_snappy(packed, plain, limit),
            Compression::Lz4 => read(&mut FrameDecoder::new(packed)),
            Compression::Zstd => {
                let context = self.zstd.get_or_insert_default();
                // A damaged batch leaves the context in the middle of a frame.
                let _ = context.reset(ResetDirective::SessionOnly);
                read(&mut zstd::Decoder::with_context(packed, context))
            }
        };
        match fits {
            Ok(true) => Ok(&self.plain),
            Ok(false) => Err(too_large(limit)),
            Err(cause) => Err(damaged(format_args!("a record batch is not valid {name}: {cause}"))),
        }
    }
}

/// Returns whether the result is within `limit`.
fn inflate_snappy(packed: &[u8], plain: &mut Vec<u8>, limit: usize) -> io::Result<bool> {
    let cut_short = || io::Error::from(io::ErrorKind::UnexpectedEof);
    let mut append = |block: &[u8]| {
        let (start, length) = (plain.len(), snap::raw::decompress_len(block)?);
        if length > block.len() * SNAPPY_MOST_GROWTH {
            return Err(cut_short());
        }
        if start + length > limit {
            return Ok(false);
        }
        plain.resize(start + length, 0);
        snap::raw::Decoder::new().decompress(block, &mut plain[start..])?;
        Ok(true)
    };
    let Some(framed) = packed.strip_prefix(XERIAL_MAGIC) else { return append(packed) };
    let mut rest = Cursor(framed.get(XERIAL_VERSIONS.len()..).ok_or_else(cut_short)?);
    while !rest.0.is_empty() {
        let block = rest.i32().and_then(|length| rest.bytes(length.into()));
        if !append(block.ok_or_else(cut_short)?)? {
            return Ok(false);
        }
    }
    Ok(true)
}

millbeck_core::debug_by_name!(Compressor);
millbeck_core::debug_by_name!(Inflater);
