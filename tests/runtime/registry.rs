//! The registry's serdes, against a local server that follows Confluent's REST API.

use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use millbeck::registry::{JsonSchema, Protobuf, Registry};
use millbeck::serdes::Utf8;
use millbeck::{
    ConfigBuilder, ErrorKind, ErrorPolicy, Record, Serde, StoreBuilder, TestDriver, Topic, Topology,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::bed::*;
use crate::topologies::*;

on_both_clusters!(an_outage_is_waited_out_and_only_an_unknown_id_is_a_bad_record);

const OLD: &str = r#"{"type":"record","name":"Payment","fields":[{"name":"cents","type":"int"}]}"#;
const NEW: &str = r#"{"type":"record","name":"Payment","fields":[
    {"name":"cents","type":"long"},{"name":"note","type":["null","string"],"default":null}]}"#;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Payment {
    cents: i64,
    note: Option<String>,
}

#[derive(Default)]
struct Server {
    /// Each subject with what was posted to it. An id is its place, from 1.
    schemas: Mutex<Vec<(String, Value)>>,
    /// The status with which it answers everything, unless that is 0.
    outage: AtomicU16,
    refusals: AtomicU32,
}

type Reply = Result<Json<Value>, (StatusCode, Json<Value>)>;

fn refusal(status: u16, code: u32) -> (StatusCode, Json<Value>) {
    (status.try_into().unwrap(), Json(json!({ "error_code": code, "message": "refused" })))
}

impl Server {
    async fn start() -> (Arc<Self>, Registry) {
        let register = async |State(it): State<Arc<Self>>,
                              Path(subject): Path<String>,
                              body: String|
               -> Reply {
            it.check()?;
            if subject == "incompatible" {
                return Err(refusal(409, 409));
            }
            Ok(Json(json!({ "id": it.add(&subject, serde_json::from_str(&body).unwrap()) })))
        };
        let by_id = async |State(it): State<Arc<Self>>, Path(id): Path<usize>| -> Reply {
            it.check()?;
            it.schemas
                .lock()
                .unwrap()
                .get(id - 1)
                .map(|it| Json(it.1.clone()))
                .ok_or(refusal(404, 40403))
        };
        let by_subject = async |State(it): State<Arc<Self>>,
                                Path((subject, _)): Path<(String, u32)>|
               -> Reply {
            let schemas = it.schemas.lock().unwrap();
            let place = schemas.iter().position(|it| it.0 == subject).ok_or(refusal(404, 40401))?;
            Ok(Json(json!({ "id": place + 1, "schema": schemas[place].1["schema"] })))
        };
        let server = Arc::<Self>::default();
        let router = Router::new()
            .route("/subjects/{subject}/versions", post(register))
            .route("/subjects/{subject}/versions/{version}", get(by_subject))
            .route("/schemas/ids/{id}", get(by_id));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, router.with_state(server.clone())).into_future());
        let registry = Registry::builder(&url)
            .no_proxy()
            .basic_auth("ada", "s3cret")
            .patience(Duration::from_secs(1));
        (server, registry.build().unwrap())
    }

    fn add(&self, subject: &str, schema: Value) -> u8 {
        let mut schemas = self.schemas.lock().unwrap();
        schemas.push((subject.into(), schema));
        schemas.len() as u8
    }

    fn check(&self) -> Result<(), (StatusCode, Json<Value>)> {
        let status = self.outage.load(Ordering::Relaxed);
        self.refusals.fetch_add(u32::from(status > 0), Ordering::Relaxed);
        if status == 0 { Ok(()) } else { Err(refusal(status, u32::from(status) * 100 + 1)) }
    }
}

fn encoded<S: Serde>(serde: &S, item: &S::Item) -> Vec<u8> {
    let mut bytes = Vec::new();
    serde.serialize(item, &mut bytes).unwrap();
    bytes
}

#[tokio::test]
async fn each_format_has_confluents_bytes() {
    let (server, registry) = Server::start().await;
    let payment = Payment { cents: 3, note: Some("a".into()) };
    let avro = registry.avro::<Payment>("a-value", NEW).await.unwrap();
    assert_eq!(encoded(&avro, &payment), [0, 0, 0, 0, 1, 6, 2, 2, b'a']);
    assert_eq!(avro.deserialize(&encoded(&avro, &payment)).unwrap(), payment);
    assert_mentions(
        &avro.deserialize(&[0, 0, 0, 0, 1, 6, 0, 9]).unwrap_err(),
        &["1 bytes are left"],
    );

    assert_mentions(&avro.deserialize(&[0, 0x80, 0, 0, 1]).unwrap_err(), &["no schema can have"]);

    let json = registry.json::<Payment>("j-value", r#"{"type":"object"}"#).await.unwrap();
    assert_eq!(encoded(&json, &payment), b"\0\0\0\0\x02{\"cents\":3,\"note\":\"a\"}");
    assert_eq!(
        JsonSchema::<Payment>::reader().deserialize(&encoded(&json, &payment)).unwrap(),
        payment
    );
    assert_mentions(&json.deserialize(b"{\"cents\":3}").unwrap_err(), &["framing"]);
    assert!(JsonSchema::reader().serialize(&payment, &mut Vec::new()).is_err());

    let proto =
        registry.protobuf::<String>("p-value", "message Text { string value = 1; }").await.unwrap();
    for (serde, path) in [(proto.clone(), &[0][..]), (proto.message_at(&[1, 0]), &[4, 2, 0])] {
        let bytes = encoded(&serde, &"hi".to_owned());
        assert_eq!(bytes, [&[0, 0, 0, 0, 3], path, b"\x0a\x02hi"].concat());
        assert_eq!(Protobuf::<String>::reader().deserialize(&bytes).unwrap(), "hi");
    }
    let types =
        Vec::from_iter(server.schemas.lock().unwrap().iter().map(|it| it.1["schemaType"].clone()));
    assert_eq!(types, ["AVRO", "JSON", "PROTOBUF"]);

    assert_eq!(
        registry.avro::<Payment>("incompatible", NEW).await.unwrap_err().kind(),
        ErrorKind::Config
    );
    server.outage.store(500, Ordering::Relaxed);
    let error = registry.avro::<Payment>("a-value", NEW).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && server.refusals.load(Ordering::Relaxed) > 1);
    assert!(!format!("{error:?} {registry:?}").contains("s3cret"));
}

#[tokio::test]
async fn the_test_driver_waits_for_a_schema_with_references_and_a_renamed_field() {
    let (server, registry) = Server::start().await;
    let record = |name: &str, fields: Value| {
        json!({ "type": "record", "name": name, "fields": fields }).to_string()
    };
    let reference = |name: &str| json!({ "name": name, "subject": name, "version": 1 });
    let inner = record("Payment", json!([{ "name": "pence", "type": "int" }]));
    server.add("Payment", json!({ "schema": inner }));
    let middle = record("Refunds", json!([{ "name": "last", "type": ["null", "Payment"] }]));
    server.add("Refunds", json!({ "schema": middle, "references": [reference("Payment")] }));
    let written = record(
        "Outer",
        json!([{ "name": "it", "type": "Payment" }, { "name": "other", "type": "Refunds" }]),
    );
    let references = [reference("Refunds"), reference("Payment")];
    let id = server.add("outer", json!({ "schema": written, "references": references }));
    let renamed =
        NEW.replace(r#""type":"long""#, r#""type":"long","default":0,"aliases":["pence"]"#);
    let read = record(
        "Outer",
        json!([{ "name": "it", "type": serde_json::from_str::<Value>(&renamed).unwrap() }]),
    );
    #[derive(Serialize, Deserialize)]
    struct Outer {
        it: Payment,
    }
    let mut builder = Topology::builder();
    let source = builder.source("in", Utf8, registry.avro_reader::<Outer>(&read).unwrap());
    builder.sink("out", source, Utf8, millbeck::serdes::Json::new());
    let mut driver = TestDriver::new(&builder.build().unwrap()).unwrap();
    for cents in [2, 4] {
        let record = Record::new("k".into(), vec![0, 0, 0, 0, id, cents, 0], at(1));
        driver.pipe(&Topic::new("in", Utf8, millbeck::serdes::Bytes), record).unwrap();
    }
    within(driver.finish_calls()).await.unwrap();
    let output = values(driver.read(&topic("out")).unwrap());
    assert_eq!(output, [r#"{"it":{"cents":1,"note":null}}"#, r#"{"it":{"cents":2,"note":null}}"#]);
}

async fn an_outage_is_waited_out_and_only_an_unknown_id_is_a_bad_record(bed: Bed) {
    let ((server, registry), (input, output)) = (Server::start().await, bed.in_and_out(1).await);
    let old = server.add("in-value", json!({ "schema": OLD }));
    // Each start registers afresh, and so finds its store written under an id that is new to it.
    let start = async |outage| {
        let (mut builder, stored) =
            (Topology::builder(), registry.avro::<Payment>("sums-value", NEW).await.unwrap());
        let store = builder.store(StoreBuilder::key_value("sums", Utf8, stored));
        let source = builder.source(&*input, Utf8, registry.avro_reader::<Payment>(NEW).unwrap());
        let mut node = builder.processor("sum", source);
        let sums = node.attach(&store);
        let summed = node.build(run(sums, |sums, ctx, payment: Record<String, Payment>| {
            // Swallowing the store's error must not make the sum start again.
            let before = ctx.store(*sums).get(&payment.key).ok().flatten().map_or(0, |it| it.cents);
            let sum = Payment { cents: before + payment.value.cents, note: None };
            ctx.store(*sums).put(&payment.key, &sum)?;
            ctx.forward(payment.with_value(sum.cents.to_string()))
        }));
        builder.sink(&*output, summed, Utf8, Utf8);
        server.outage.store(outage, Ordering::Relaxed);
        bed.start_with(&builder.build().unwrap(), |it: ConfigBuilder| {
            it.error_policy(ErrorPolicy::skip())
        })
        .await
    };
    for outage in [500, 401] {
        bed.produce(&input, [raw("k", [0, 0, 0, 0, old, 2], 1), raw("k", [0, 0, 0, 0, 99, 2], 1)])
            .await;
        let application = start(outage).await;
        let refusals = server.refusals.load(Ordering::Relaxed);
        until(async || server.refusals.load(Ordering::Relaxed) > refusals + 4).await;
        assert_eq!((application.stats().processed, application.stats().skipped), (0, 0));
        server.outage.store(0, Ordering::Relaxed);
        assert_eq!(finish(application).await.skipped, 1);
    }
    assert_eq!(bed.values(&output).await, ["1", "2"]);
}
