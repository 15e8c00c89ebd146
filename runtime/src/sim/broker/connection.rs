//! A connection from a simulated process to a broker. By the process's `Weather`, a request or a response is
//! delayed or lost, and a request is carried out after its sender has given up, or a second time.

use std::sync::Arc;

use anyhow::{Result, bail};
use bytes::Bytes;
use futures::future::BoxFuture;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{
    Decodable, Encodable, HeaderVersion, decode_request_header_from_buffer,
};
use millbeck_wire::{Address, Host, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::sleep;

use super::Broker;
use super::fetch::Session;
use crate::sim::network::Link;

const SOCKET_BYTES: usize = 1 << 20;

/// Runs a client on its process's own runtime.
pub(in crate::sim) struct SimulatedHost(pub Arc<Link>);

impl Host for SimulatedHost {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        tokio::spawn(task);
    }

    fn connect<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let (client, server) = tokio::io::duplex(SOCKET_BYTES);
            let broker = Broker { id: address.host.parse()?, link: self.0.clone() };
            self.0.world.broker.spawn(broker.serve(server));
            Ok(Box::new(client) as Box<dyn Stream>)
        })
    }
}

async fn read_frame(stream: &mut DuplexStream) -> std::io::Result<Bytes> {
    let mut frame = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut frame).await?;
    Ok(frame.into())
}

fn reply<R: Encodable + HeaderVersion>(header: &RequestHeader, response: R) -> Result<Vec<u8>> {
    let (version, mut frame) = (header.request_api_version, vec![0; 4]);
    let header = ResponseHeader::default().with_correlation_id(header.correlation_id);
    header.encode(&mut frame, R::header_version(version))?;
    response.encode(&mut frame, version)?;
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    Ok(frame)
}

impl Broker {
    async fn serve(self, mut stream: DuplexStream) {
        let (link, mut session) = (&self.link, Session::default());
        while let Ok(request) = read_frame(&mut stream).await {
            let delay = link.lateness().unwrap_or_else(|| link.delay());
            sleep(delay).await;
            if link.loses() {
                break;
            }
            let response = match self.answer(request.clone(), &mut session).await {
                Ok(response) => response,
                Err(error) => {
                    return self.world().note_violation(format!("a request was wrong: {error:#}"));
                }
            };
            self.repeat_later(request);
            if link.loses() {
                break;
            }
            sleep(link.delay()).await;
            // The requests that follow are carried out even if their sender has gone.
            let _ = stream.write_all(&response).await;
        }
        // A lost message either breaks the connection, or leaves it silent.
        if self.world().chance(0.5) {
            while read_frame(&mut stream).await.is_ok() {}
        }
    }

    /// Now and then carries a request out once more, if it is one that the protocol makes safe to repeat.
    fn repeat_later(&self, request: Bytes) {
        let Ok(header) = decode_request_header_from_buffer(&mut request.clone()) else { return };
        let key = ApiKey::try_from(header.request_api_key);
        let is_safe = matches!(
            (key, header.request_api_version),
            (Ok(ApiKey::Produce), _) | (Ok(ApiKey::EndTxn), 5..)
        );
        if let Some(delay) = self.link.lateness().filter(|_| is_safe) {
            let (broker, delay) = (self.clone(), self.world().up_to(delay));
            tokio::spawn(async move {
                sleep(delay).await;
                broker.answer(request, &mut Session::default()).await
            });
        }
    }

    async fn answer(&self, mut request: Bytes, session: &mut Session) -> Result<Vec<u8>> {
        let header = &decode_request_header_from_buffer(&mut request)?;
        let (body, version) = (&mut request, header.request_api_version);
        macro_rules! body {
            () => {
                Decodable::decode(body, version)?
            };
        }
        match ApiKey::try_from(header.request_api_key) {
            Ok(ApiKey::ApiVersions) => {
                let _: ApiVersionsRequest = body!();
                reply(header, self.inspect(|brokers, _| brokers.api_versions()))
            }
            Ok(ApiKey::Metadata) => reply(header, self.metadata(body!())),
            Ok(ApiKey::ListOffsets) => reply(header, self.list_offsets(body!())),
            Ok(ApiKey::OffsetForLeaderEpoch) => reply(header, self.epoch_ends(body!())),
            Ok(ApiKey::Fetch) => reply(header, self.fetch(body!(), session).await),
            Ok(ApiKey::Produce) => reply(header, self.produce(body!(), version)),
            Ok(ApiKey::FindCoordinator) => reply(header, self.find_coordinator(body!())),
            Ok(ApiKey::InitProducerId) => reply(header, self.init_producer(body!())),
            Ok(ApiKey::AddPartitionsToTxn) => reply(header, self.add_partitions(body!())),
            Ok(ApiKey::AddOffsetsToTxn) => reply(header, self.add_group(body!())),
            Ok(ApiKey::TxnOffsetCommit) => reply(header, self.add_offsets(body!(), version)),
            Ok(ApiKey::EndTxn) => reply(header, self.end_transaction(body!(), version)),
            Ok(ApiKey::OffsetCommit) => reply(header, self.commit_offsets(body!())),
            Ok(ApiKey::OffsetFetch) => reply(header, self.fetch_offsets(body!())),
            other => bail!("the simulated brokers have no {other:?}"),
        }
    }
}
