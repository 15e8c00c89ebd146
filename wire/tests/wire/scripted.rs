//! A client against a broker that answers as a test tells it to, on a paused clock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::BoxFuture;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::metadata_response::{MetadataResponseBroker, MetadataResponseTopic};
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse, MetadataResponse};
use kafka_protocol::protocol::{Encodable, StrBytes};
use millbeck_wire::{Address, Error, ErrorKind, Host, Lookup, Settings, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::Instant;

/// The newest version of `Metadata` that has plain lengths.
const VERSION: i16 = 8;

/// Given a host's name and a request's correlation id, gives the bytes that answer a request for metadata.
type Script = Arc<dyn Fn(&str, &[u8]) -> Vec<u8> + Send + Sync>;

struct Brokers(Script);

fn frame(correlation: &[u8], body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), correlation, body].concat()
}

fn body(response: impl Encodable, version: i16) -> Vec<u8> {
    let mut bytes = Vec::new();
    response.encode(&mut bytes, version).unwrap();
    bytes
}

/// Names `host` as the only broker.
fn metadata(host: &'static str, throttle_ms: i32) -> Vec<u8> {
    metadata_of("topic".into(), host, throttle_ms)
}

fn metadata_of(topic: String, host: &'static str, throttle_ms: i32) -> Vec<u8> {
    let broker = MetadataResponseBroker::default().with_host(host.into()).with_port(9092);
    let topic = MetadataResponseTopic::default().with_name(Some(StrBytes::from(topic).into()));
    body(
        MetadataResponse::default()
            .with_brokers(vec![broker])
            .with_topics(vec![topic])
            .with_throttle_time_ms(throttle_ms),
        VERSION,
    )
}

async fn serve(mut stream: DuplexStream, host: String, script: Script) -> std::io::Result<()> {
    loop {
        let mut request = vec![0; stream.read_u32().await? as usize];
        stream.read_exact(&mut request).await?;
        let answer = if request[1] == ApiKey::ApiVersions as u8 {
            let spoken = ApiVersion::default()
                .with_api_key(ApiKey::Metadata as i16)
                .with_max_version(VERSION);
            frame(
                &request[4..8],
                &body(ApiVersionsResponse::default().with_api_keys(vec![spoken]), 0),
            )
        } else {
            script(&host, &request[4..8])
        };
        stream.write_all(&answer).await?;
    }
}

impl Host for Brokers {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        tokio::spawn(task);
    }

    fn connect<'a>(
        &'a self,
        address: &'a Address,
    ) -> BoxFuture<'a, anyhow::Result<Box<dyn Stream>>> {
        let (client, server) = tokio::io::duplex(1 << 16);
        tokio::spawn(serve(server, address.host.clone(), self.0.clone()));
        Box::pin(async { Ok(Box::new(client) as _) })
    }
}

fn lookup(
    servers: &str,
    script: impl Fn(&str, &[u8]) -> Vec<u8> + Send + Sync + 'static,
) -> Lookup {
    Lookup::new(Arc::new(Brokers(Arc::new(script))), Settings::new(servers, "test"))
}

async fn ask(lookup: &Lookup) -> Result<(), Error> {
    lookup.partition_counts(vec!["topic".into()]).await.map(|counts| assert_eq!(counts.len(), 1))
}

#[tokio::test(start_paused = true)]
async fn a_response_that_is_cut_short_corrupt_or_huge_is_an_error_that_says_so() {
    let sound = metadata("a", 0);
    let endless_list = [&[0; 4][..], &300_000_i32.to_be_bytes(), &[0; 400_000]].concat();
    let damaged = (0..sound.len()).map(|end| sound[..end].to_vec()).chain([endless_list]);
    for body in damaged {
        let error =
            ask(&lookup("a", move |_, correlation| frame(correlation, &body))).await.unwrap_err();
        assert!(
            error
                .detail
                .starts_with("the broker at a:9092: its response to a MetadataRequest is damaged"),
            "{error}"
        );
    }
    for (answer, complaint) in [
        (frame(&[9; 4], &sound), "it belongs to another request"),
        (vec![0x7f; 4], "a response has 2139062143 bytes, and the limit is"),
        (vec![0, 0, 1, 0, 1], "answer"),
    ] {
        let error = ask(&lookup("a", move |_, _| answer.clone())).await.unwrap_err();
        assert!(
            error.kind == ErrorKind::Unreachable && error.detail.contains(complaint),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn no_request_is_sent_while_the_broker_throttles() {
    let (began, arrivals) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let noted = arrivals.clone();
    let lookup = lookup("a", move |_, correlation| {
        noted.lock().unwrap().push(began.elapsed().as_secs());
        frame(correlation, &metadata("a", 7000))
    });
    for _ in 0..3 {
        ask(&lookup).await.unwrap();
    }
    assert_eq!(*arrivals.lock().unwrap(), [0, 7, 14]);
}

#[tokio::test(start_paused = true)]
async fn a_silent_broker_costs_a_moment_and_the_bootstrap_servers_are_asked_again() {
    let began = Instant::now();
    // Only one bootstrap server answers, and the broker that it names never does.
    let lookup = lookup("silent,front", |host, correlation| {
        if host == "front" { frame(correlation, &metadata("gone", 0)) } else { Vec::new() }
    });
    ask(&lookup).await.unwrap();
    assert!(began.elapsed() < Duration::from_secs(1));
    ask(&lookup).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_question_that_waits_behind_many_others_does_not_time_out() {
    let (began, topics) = (Instant::now(), Mutex::new(0..));
    let lookup = lookup("a", move |_, correlation| {
        let topic = topics.lock().unwrap().next().unwrap();
        frame(correlation, &metadata_of(topic.to_string(), "a", 300))
    });
    let questions = (0..500).map(|topic| lookup.partition_counts(vec![topic.to_string()]));
    let answers = futures::future::try_join_all(questions).await.unwrap();
    assert!(answers.iter().all(|counts| counts.len() == 1));
    assert!(began.elapsed() > Settings::new("a", "test").request_timeout * 2);
}
