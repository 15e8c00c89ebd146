//! Reads numbers and byte strings off the front of a slice. Each method gives `None` if the bytes run out
//! or make no sense.

pub(super) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (&taken, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(taken)
    }

    pub fn i16(&mut self) -> Option<i16> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Option<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Option<i64> {
        self.array().map(i64::from_be_bytes)
    }

    /// A zigzag number in groups of seven bits, lowest first.
    #[inline(always)]
    pub fn varint(&mut self) -> Option<i64> {
        let zigzag = match *self.0 {
            [low @ 0..0x80, ref rest @ ..] => {
                self.0 = rest;
                u64::from(low)
            }
            [low, high @ 0..0x80, ref rest @ ..] => {
                self.0 = rest;
                u64::from(low & 0x7f) | u64::from(high) << 7
            }
            _ => {
                let (zigzag, length) = long_varint(self.0)?;
                self.0 = &self.0[length..];
                zigzag
            }
        };
        Some((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    #[inline(always)]
    pub fn bytes(&mut self, length: i64) -> Option<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(length.try_into().ok()?)?;
        self.0 = rest;
        Some(taken)
    }

    /// Like `bytes`, but a length of -1 stands for null.
    #[inline(always)]
    pub fn nullable(&mut self, length: i64) -> Option<Option<&'a [u8]>> {
        if length == -1 { Some(None) } else { self.bytes(length).map(Some) }
    }

    /// A nullable byte string behind its length as a varint.
    #[inline(always)]
    pub fn sized(&mut self) -> Option<Option<&'a [u8]>> {
        let length = self.varint()?;
        self.nullable(length)
    }
}

/// The bits of a varint of any length, and how many bytes it has.
fn long_varint(bytes: &[u8]) -> Option<(u64, usize)> {
    let length = bytes.iter().take(10).position(|&byte| byte < 0x80)? + 1;
    let groups = bytes[..length].iter().rev();
    Some((groups.fold(0, |bits, &byte| bits << 7 | u64::from(byte & 0x7f)), length))
}
