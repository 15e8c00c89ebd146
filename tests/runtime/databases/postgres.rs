//! The PostgreSQL sink on a real server: its statements, its errors and its connections. `fleet` has the test
//! with kills and freezes.

use millbeck::postgres::{Postgres, PostgresTable};
use millbeck::serdes::{I64, Nullable, Utf8};
use millbeck::{Error, ErrorKind, Record, TestDriver, Topic, Topology};

use super::server::Server;
use crate::bed::*;
use crate::topologies::{assert_mentions, at};

type Table = PostgresTable<String, Option<i64>>;

fn topology(name: &str, input: &str, table: Table) -> Result<Topology, Error> {
    let mut builder = Topology::builder();
    let source = builder.source(input, Utf8, Nullable(I64));
    builder.database_sink(name, source, Utf8, Nullable(I64), table);
    builder.build()
}

async fn write(table: Table, records: &[(&str, Option<i64>)]) -> Result<(), Error> {
    let mut driver = TestDriver::new(&topology("books", "in", table)?)?;
    for &(key, value) in records {
        driver
            .pipe(&Topic::new("in", Utf8, Nullable(I64)), Record::new(key.into(), value, at(7)))?;
    }
    driver.write_to_databases().await
}

fn with_columns(table: Table) -> Table {
    table.column("account", |it| Ok(it.key.clone())).column("cents", |it| Ok(it.value))
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn rows_are_appended_replaced_and_deleted_in_order_and_any_text_stays_data() {
    let setup = r#"
        CREATE TABLE log (id serial, account varchar(40), cents bigint);
        CREATE TABLE seen (account text PRIMARY KEY);
        CREATE SCHEMA "a.b'";
        CREATE TABLE "a.b'"."Sums""; DROP TABLE log; --" (
            "$1" bigint, "k""ey" varchar(40), "select" bigint, note text DEFAULT 'kept', UNIQUE ("k""ey", "select"))"#;
    let server = Server::start(false, setup).await;
    let postgres = Postgres::new(&server.url("postgres")).unwrap();
    let odd = "'); DROP TABLE log; --\\ é";
    let records = [
        ("a", Some(1)),
        ("b", Some(2)),
        ("a", None),
        (odd, Some(3)),
        ("a", Some(4)),
        ("b", None),
        ("c", None),
        (odd, Some(5)),
    ];

    let sums: Table = postgres.upsert_into("Sums\"; DROP TABLE log; --").schema("a.b'");
    let sums = sums
        .column("$1", |it| Ok(it.value.expect("a deletion has no values")))
        .key("k\"ey", |it| Ok(it.key.clone()))
        .key("select", |it| Ok(it.timestamp.as_millis()))
        .delete_if(|it| it.value.is_none());
    write(sums, &records).await.unwrap();
    let found =
        server.rows(r#"SELECT * FROM "a.b'"."Sums""; DROP TABLE log; --" ORDER BY 1"#).await;
    assert_eq!(found, ["4|a|7|kept".into(), format!("5|{odd}|7|kept")]);
    let positions = r#"SELECT application_id, sink, partition, split_part(position, ':', 3) FROM "a.b'".millbeck_positions"#;
    assert_eq!(server.rows(positions).await, ["test|books|0|8"]);

    let seen: Table = postgres.upsert_into("seen");
    write(seen.key("account", |it| Ok(it.key.clone())), &records).await.unwrap();
    assert_eq!(server.rows("SELECT count(*) FROM seen").await, ["4"]);

    let many = Vec::from_iter((0..2500).map(|cents| ("z", Some(cents))));
    let log = with_columns(postgres.append_to("log")).skip_if(|it| it.key == "b");
    write(log, &[&records[..], &many].concat()).await.unwrap();
    let kept = records.iter().chain(&many).filter(|it| it.0 != "b");
    let text = |(key, cents): &(_, Option<i64>)| {
        format!("{key}|{}", cents.map_or("null".into(), |it| it.to_string()))
    };
    assert_eq!(
        server.rows("SELECT account, cents FROM log ORDER BY id").await,
        Vec::from_iter(kept.map(text))
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn what_the_table_refuses_stops_the_application_with_an_error_that_quotes_no_value() {
    let setup = "
        CREATE TYPE color AS ENUM ('red');
        CREATE TABLE checked (account text UNIQUE, cents bigint CHECK (cents > 0));
        CREATE TABLE deferred (account text UNIQUE DEFERRABLE INITIALLY DEFERRED, cents bigint);
        CREATE TABLE colors (account text CHECK (account::color = 'red'), cents bigint);
        CREATE TABLE narrow (account text, cents integer);
        CREATE UNLOGGED TABLE fleeting (account text, cents bigint);
        CREATE TABLE parted (account text, cents bigint) PARTITION BY LIST (account);
        CREATE UNLOGGED TABLE fleeting_part PARTITION OF parted DEFAULT";
    let server = Server::start(false, setup).await;
    let postgres = Postgres::new(&server.url("postgres")).unwrap();
    let append = |table| with_columns(postgres.append_to(table));
    let upsert = |table| -> Table { postgres.upsert_into(table) };
    let cases = [
        (append("checked"), ErrorKind::Produce, "violates unique constraint"),
        (append("deferred"), ErrorKind::Produce, "violates unique constraint"),
        (
            append("colors"),
            ErrorKind::Produce,
            "invalid input value for enum color (SQLSTATE 22P02)",
        ),
        (
            upsert("checked").key("account", |_| Ok(None::<String>)),
            ErrorKind::Produce,
            "\"account\" is null",
        ),
        (
            upsert("checked").key::<String>("account", |_| anyhow::bail!("no account")),
            ErrorKind::Produce,
            "the column \"account\": no account",
        ),
        (append("narrow"), ErrorKind::Config, "\"cents\" is a int4, which cannot take"),
        (append("Checked"), ErrorKind::Config, "\"Checked\" does not exist"),
        (append("fleeting"), ErrorKind::Config, "unlogged"),
        (append("parted"), ErrorKind::Config, "unlogged"),
        (
            upsert("narrow").key("account", |it| Ok(it.key.clone())),
            ErrorKind::Produce,
            "no unique or exclusion",
        ),
    ];
    for (table, kind, complaint) in cases {
        let bed = Bed::memory();
        let input = bed.topic("in", 1).await;
        bed.produce(&input, [7654321_i64, 7654322].map(|it| raw("secret", it.to_be_bytes(), 1)))
            .await;
        let error =
            within(bed.start(&topology("books", &input, table).unwrap()).await.failed()).await;
        assert_mentions(&error, &[complaint]);
        let text = error.to_string();
        assert!(
            error.kind() == kind && !text.contains("secret") && !text.contains("76543"),
            "{error:?}"
        );
    }
    let written = server.rows("SELECT * FROM checked UNION ALL SELECT * FROM deferred").await;
    assert_eq!(written, ["secret|7654321"; 2]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_locked_table_and_a_read_only_server_are_waited_out() {
    let server = Server::start(false, "CREATE TABLE log (account text, cents bigint)").await;
    let table = with_columns(Postgres::new(&server.url("postgres")).unwrap().append_to("log"));
    let (bed, operator) = (Bed::memory(), server.connect().await);
    let input = bed.topic("in", 2).await;
    bed.produce(&input, (0..10_i64).map(|it| raw(&it.to_string(), it.to_be_bytes(), 1))).await;
    let read_only = "ALTER ROLE postgres SET default_transaction_read_only";
    operator.batch_execute(&format!("{read_only} = on")).await.unwrap();
    operator.batch_execute("BEGIN; LOCK log").await.unwrap();
    let application = bed.start(&topology("books", &input, table).unwrap()).await;
    until(async || server.log().contains("due to lock timeout")).await;
    operator.batch_execute("COMMIT").await.unwrap();
    until(async || server.log().contains("in a read-only transaction")).await;
    operator.batch_execute(&format!("{read_only} = off")).await.unwrap();
    assert_eq!(finish(application).await.rollbacks, 0);
    assert_eq!(server.rows("SELECT count(*), sum(cents) FROM log").await, ["10|45"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn tls_is_verified_a_password_is_never_shown_and_a_role_needs_few_rights() {
    let setup = "
        CREATE TABLE log (account text, cents bigint, encrypted boolean);
        CREATE FUNCTION is_encrypted() RETURNS boolean LANGUAGE sql
            AS 'SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()';
        ALTER TABLE log ALTER encrypted SET DEFAULT is_encrypted();
        REVOKE CREATE ON SCHEMA public FROM PUBLIC;
        CREATE ROLE clerk LOGIN PASSWORD 'open sesame';
        GRANT INSERT ON log TO clerk";
    let server = Server::start(true, setup).await;
    let certificate = std::fs::read(server.directory.path().join("cert.pem")).unwrap();
    let trusting = |url: &str| Postgres::new(url).unwrap().trust(&certificate).unwrap();
    let attempt = async |postgres: Postgres| {
        assert_eq!(format!("{postgres:?}"), "Postgres { .. }");
        write(with_columns(postgres.append_to("log")), &[("a", Some(1))]).await
    };
    let url = server.url("clerk:open%20sesame") + "?sslmode=require";
    let by_name = format!("host=localhost hostaddr=127.0.0.1 port={} user=postgres", server.port);
    for (postgres, complaint) in [
        (Postgres::new(&url).unwrap(), "certificate verify failed"),
        (trusting(&by_name), "hostname mismatch"),
        (trusting(&url).password("not sesame"), "password authentication failed"),
        (trusting(&url), "cannot create the table \"public\".\"millbeck_positions\""),
    ] {
        let error = attempt(postgres).await.unwrap_err();
        assert_mentions(&error, &[complaint]);
        assert!(!format!("{error:?}").contains("sesame"), "{error:?}");
    }

    let page = include_str!("../../../docs/databases.md");
    let documented =
        page.split("```sql\n").find(|it| it.starts_with("CREATE TABLE millbeck_positions"));
    server.rows(documented.unwrap().split("```").next().unwrap()).await;
    server.rows("GRANT SELECT, INSERT, UPDATE ON millbeck_positions TO clerk").await;
    attempt(trusting(&url)).await.unwrap();
    let plain = Postgres::new(&(server.url("clerk") + "?sslmode=disable")).unwrap();
    attempt(plain.password("open sesame")).await.unwrap();
    assert_eq!(server.rows("SELECT encrypted FROM log").await, ["t", "f"]);
}

#[test]
fn mistakes_are_found_with_no_server() {
    for text in [
        "host=db password=open sesame",
        "host=db password=open sesame=",
        "password=sesame",
        "postgresql://a:sesame@db:x",
    ] {
        let error = Postgres::new(text).unwrap_err();
        assert!(error.kind() == ErrorKind::Config && !format!("{error:?}").contains("sesame"));
    }
    let postgres = Postgres::new("host=127.0.0.1").unwrap();
    assert_mentions(&postgres.clone().trust(b"nothing").unwrap_err(), &["not PEM"]);
    let append = |table: &str| with_columns(postgres.append_to(table));
    for (table, complaint) in [
        (append(&"x".repeat(64)), "1 to 63 bytes"),
        (append("t").schema(""), "1 to 63 bytes"),
        (append("t").column("a\0b", |_| Ok(1)), "none of them zero"),
        (append("t").column("cents", |_| Ok(1)), "added twice"),
        (append("t").key("id", |_| Ok(1)), "are for `upsert_into`"),
        (append("t").delete_if(|_| true), "are for `upsert_into`"),
        (with_columns(postgres.upsert_into("t")), "needs a `key`"),
        (postgres.append_to("t"), "no column"),
    ] {
        assert_mentions(&topology("books", "in", table).unwrap_err(), &["\"books\"", complaint]);
    }
}
