//! Frames requests and responses on a byte stream. A *frame* is a message behind its 32-bit length.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiVersionsRequest, RequestHeader};
use kafka_protocol::protocol::{Encodable, StrBytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::api::{Api, Versions, decode, text};
use crate::error::{Error, ErrorKind};
use crate::host::Stream;

/// The limit on a response while the connection is being set up.
const LARGEST_GREETING: usize = 1 << 20;
/// A buffer of up to this size is kept for the next frame. A larger frame's buffer grows as its bytes arrive.
const KEPT_BYTES: usize = 16 << 20;

/// What is needed to decode a request's response.
#[derive(Clone, Copy, Default)]
pub(super) struct Sent {
    pub version: i16,
    pub correlation: i32,
}

pub(super) struct Socket {
    stream: Box<dyn Stream>,
    client_id: StrBytes,
    /// The versions that the broker speaks, by API key.
    versions: BTreeMap<i16, Versions>,
    correlation: i32,
    output: BytesMut,
    /// The length of the frame that is being read, as far as it has arrived.
    length: Vec<u8>,
    input: BytesMut,
}

impl Socket {
    /// Asks the broker which versions it speaks (KIP-35).
    pub async fn greet(stream: Box<dyn Stream>, client_id: &str) -> Result<Self> {
        use kafka_protocol::protocol::Request as _;
        // Every broker understands version 0 of this question.
        let versions = [(ApiVersionsRequest::KEY, 0..=0)].into();
        let (client_id, (correlation, output, length, input)) =
            (text(client_id), Default::default());
        let mut socket = Self { stream, client_id, versions, correlation, output, length, input };
        let answer = socket.exchange(ApiVersionsRequest::default()).await;
        let answer = answer.context("it did not answer as a broker with this security.protocol")?;
        Error::check(answer.error_code)?;
        let spoken = answer.api_keys.iter().map(|it| (it.api_key, it.min_version..=it.max_version));
        socket.versions = spoken.collect();
        Ok(socket)
    }

    /// Sends a request and waits for its response. No other may be under way.
    pub async fn exchange<R: Api>(&mut self, request: R) -> Result<R::Response> {
        let Sent { version, correlation } = self.encode(request, R::SPOKEN)?;
        self.write().await?;
        decode::<R>(self.read(LARGEST_GREETING).await?, version, correlation)
    }

    /// Encodes a request for `write`, in the newest of the `wanted` versions that the broker speaks.
    pub fn encode<R: Api>(&mut self, mut request: R, wanted: Versions) -> Result<Sent, Error> {
        let unsupported = |detail| {
            Error::new(ErrorKind::Refused(ResponseError::UnsupportedVersion.code()), detail)
        };
        let spoken = self.versions.get(&R::KEY);
        let version = wanted.clone().rev().find(|it| spoken.is_some_and(|all| all.contains(it)));
        let version = version.ok_or_else(|| {
            unsupported(format!("it has no {} of the versions {wanted:?}", R::NAME))
        })?;
        request.fit(version);
        self.correlation = self.correlation.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation)
            .with_client_id(Some(self.client_id.clone()));
        self.output.clear();
        self.output.put_u32(0);
        header
            .encode(&mut self.output, R::header_version(version))
            .and_then(|()| request.encode(&mut self.output, version))
            .map_err(|cause| unsupported(format!("{} version {version}: {cause}", R::NAME)))?;
        let length = self.output.len() as u32 - 4;
        self.output[..4].copy_from_slice(&length.to_be_bytes());
        Ok(Sent { version, correlation: self.correlation })
    }

    /// Writes the request that was encoded last.
    pub async fn write(&mut self) -> Result<()> {
        self.stream.write_all(&self.output).await?;
        if self.output.capacity() > KEPT_BYTES {
            self.output = BytesMut::new();
        }
        Ok(self.stream.flush().await?)
    }

    /// Reads the next frame, which may have up to `limit` bytes. Cancel safe.
    pub async fn read(&mut self, limit: usize) -> Result<Bytes> {
        let length = loop {
            match self.length.first_chunk() {
                Some(&length) => break u32::from_be_bytes(length) as usize,
                None => {
                    read_up_to(&mut self.stream, 4 - self.length.len(), &mut self.length).await?
                }
            }
        };
        ensure!(length <= limit, "a response has {length} bytes, and the limit is {limit}");
        // The previous frame has usually been dropped by now, and its memory is used again.
        if self.input.is_empty() && !self.input.try_reclaim(length) {
            self.input = BytesMut::with_capacity(length.min(KEPT_BYTES));
        }
        while self.input.len() < length {
            read_up_to(&mut self.stream, length - self.input.len(), &mut self.input).await?;
        }
        self.length.clear();
        let frame =
            if length > KEPT_BYTES { std::mem::take(&mut self.input) } else { self.input.split() };
        Ok(frame.freeze())
    }
}

async fn read_up_to(
    stream: &mut dyn Stream,
    most: usize,
    into: &mut (impl BufMut + Send),
) -> Result<()> {
    let read = stream.take(most as u64).read_buf(into).await?;
    ensure!(read > 0, "the broker closed the connection");
    Ok(())
}
