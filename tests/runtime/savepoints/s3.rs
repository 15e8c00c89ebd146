//! Savepoints in object storage: in memory through the library, and in a stand-in for S3 through the tool.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use millbeck::savepoint::Restore;
use millbeck::savepoint::object_store::memory::InMemory;

use super::*;
use crate::kafka::blocking;
use crate::process::example;
use crate::topologies::*;

type Objects = Arc<Mutex<BTreeMap<String, Bytes>>>;

/// Puts and gets objects, and lists the folders under `nightly/` in the bucket `backups`.
async fn serve(
    State(objects): State<Objects>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let (mut objects, stamps) = (
        objects.lock().unwrap(),
        [("etag", "\"1\""), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")],
    );
    if !headers
        .get("authorization")
        .is_some_and(|it| it.as_bytes().starts_with(b"AWS4-HMAC-SHA256 Credential=tester/"))
    {
        return StatusCode::FORBIDDEN.into_response();
    }
    if uri.query().is_some_and(|it| it.contains("list-type=2") && it.contains("prefix=nightly%2F"))
    {
        let folders = BTreeSet::from_iter(
            objects.keys().filter_map(|it| Some(it.strip_prefix("/backups/")?.rsplit_once('/')?.0)),
        );
        let folders = folders
            .iter()
            .map(|it| format!("<CommonPrefixes><Prefix>{it}/</Prefix></CommonPrefixes>"));
        return format!("<ListBucketResult>{}</ListBucketResult>", String::from_iter(folders))
            .into_response();
    }
    if method == Method::PUT {
        objects.insert(uri.path().into(), body);
        return stamps.into_response();
    }
    objects
        .get(uri.path())
        .map_or(StatusCode::NOT_FOUND.into_response(), |it| (stamps, it.clone()).into_response())
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_savepoint_goes_to_object_storage_and_back() {
    let bed = Bed::kafka();
    let (input, output) = bed.in_and_out(2).await;
    bed.produce_keys(&input, 4, 3).await;
    finish(bed.start(&counting_regrouped(&input, &output)).await).await;

    let (parent, clone) =
        (Location::in_store(Arc::new(InMemory::new()), "odd %2F name".into()), bed.sibling());
    Savepoint::create(&bed.config().build().unwrap(), &parent, QUIETLY).await.unwrap();
    let listed = Savepoint::list(&parent).await.unwrap().remove(0).savepoint.unwrap();
    restore(&clone, &listed, Restore::new()).await.unwrap();
    assert_eq!(rows(&clone, "counts").await, even_rows(4, 3));

    let (listener, objects) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Objects::default());
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(serve).with_state(objects.clone()))
            .into_future(),
    );
    let tool = async |key: &str, arguments: String| {
        let mut command = Command::new(example("../millbeck"));
        // With an endpoint and keys, the client asks no other host for anything.
        command.env_clear().envs([
            ("AWS_ENDPOINT", &*endpoint),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_REGION", "local"),
        ]);
        command.envs([("AWS_ACCESS_KEY_ID", key), ("AWS_SECRET_ACCESS_KEY", "secret")]);
        command
            .args(["savepoint", "--bootstrap-server", &bed.broker().address])
            .args(arguments.split_whitespace());
        let output = blocking(move || command.output()).await.unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        if output.status.success() { Ok(out) } else { Err(errors) }
    };
    let (create, clone) = (format!("create {} --to s3://backups/nightly", bed.id), bed.sibling());
    assert_mentions(
        &tool("stranger", create.clone()).await.unwrap_err(),
        &["cannot write", "s3://backups/nightly", "403"],
    );
    let url = tool("tester", create).await.unwrap();
    assert_eq!(objects.lock().unwrap().len(), 2);
    assert_mentions(
        &tool("tester", "list s3://backups/nightly".into()).await.unwrap(),
        &[url.trim(), ": 1"],
    );
    tool("tester", format!("restore {} --from {url} --execute", clone.id)).await.unwrap();
    assert_eq!(rows(&clone, "counts").await, even_rows(4, 3));
}
