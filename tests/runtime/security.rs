//! A broker that wants credentials and rights. Each client's log is searched for the secrets.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use millbeck::dsl::{StreamsBuilder, TimeWindows};
use millbeck::serdes::{I64, Utf8};
use millbeck::{
    Application, Config, ConfigBuilder, Error, Guarantee, OAuthToken, Optimization, Timestamp,
    Topology,
};

use crate::bed::*;
use crate::brokers::OwnBroker;
use crate::kafka::blocking;
use crate::process::{java, repository};
use crate::topologies::*;

const PASSWORD: &str = "s3cret-word";

/// A self-signed certificate for 127.0.0.1, with its key, as PEM and PKCS12.
fn make_certificate(directory: &Path) {
    let made = Command::new(repository().join("scripts/kafka/certificate")).arg(directory).status();
    let export = "pkcs12 -export -inkey key.pem -in cert.pem -passout pass:p12-word -out both.p12";
    let exported = Command::new("openssl").args(export.split(' ')).current_dir(directory).status();
    assert!(made.unwrap().success() && exported.unwrap().success());
}

/// It has a plain listener for the test's own use, one for SASL over TLS, and one for mutual TLS.
struct Secured {
    broker: OwnBroker,
    bed: Bed,
    topology: Topology,
    runs: i64,
}

impl Secured {
    async fn new() -> Self {
        let mut broker = OwnBroker::new();
        let (port, directory) = (broker.port, broker.directory.path().display().to_string());
        make_certificate(broker.directory.path());
        let [controller, sasl, tls] = [1, 2, 3].map(|next| port + next);
        let (security, sasl_ssl) = ("org.apache.kafka.common.security", "listener.name.sasl_ssl");
        let extra = format!(
            "listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller},SASL_SSL://127.0.0.1:{sasl},SSL://127.0.0.1:{tls}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL\n\
             ssl.keystore.type=PEM\nssl.keystore.location={directory}/both.pem\n\
             ssl.truststore.type=PEM\nssl.truststore.location={directory}/cert.pem\n\
             listener.name.ssl.ssl.client.auth=required\nlistener.name.ssl.ssl.enabled.protocols=TLSv1.2\n\
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER\nconnections.max.reauth.ms=600000\n\
             {sasl_ssl}.plain.sasl.jaas.config={security}.plain.PlainLoginModule required user_ada=\"{PASSWORD}\";\n\
             {sasl_ssl}.scram-sha-256.sasl.jaas.config={security}.scram.ScramLoginModule required;\n\
             {sasl_ssl}.scram-sha-512.sasl.jaas.config={security}.scram.ScramLoginModule required;\n\
             {sasl_ssl}.oauthbearer.sasl.jaas.config={security}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\";\n\
             authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n\
             super.users=User:ANONYMOUS;User:ada;User:CN=test\n"
        );
        std::fs::write(broker.directory.path().join("extra.properties"), extra).unwrap();
        broker.start().await;
        let bed = broker.bed();
        // The user's topics must not share the application's prefix, or its rights would cover them.
        for topic in ["in", "out"] {
            bed.broker().create_topic(topic, 1, &[]).await;
        }
        let mut builder = Topology::builder();
        let (store, source) = (builder.store(counts_store()), builder.source("in", Utf8, Utf8));
        let moved = builder.repartition("moved", source, Utf8, Utf8);
        let counted = count(&mut builder, moved, &store);
        builder.sink("out", counted, Utf8, I64);
        Self { broker, bed, topology: builder.build().unwrap(), runs: 0 }
    }

    fn file(&self, name: &str) -> String {
        self.broker.directory.path().join(name).display().to_string()
    }

    fn config(&self, protocol: &str, settings: &str) -> ConfigBuilder {
        let port = self.broker.port + if protocol == "SSL" { 3 } else { 2 };
        let text = format!(
            "bootstrap.servers=127.0.0.1:{port}\nsecurity.protocol={protocol}\nstart.timeout.ms=60000\n\
             repartition.purge.interval.ms=100\n{settings}"
        );
        std::fs::write(self.file("client.properties"), text).unwrap();
        self.bed.config().properties_file(self.file("client.properties")).unwrap()
    }

    fn sasl(&self, mechanism: &str, user: &str, password: &str) -> ConfigBuilder {
        let module =
            if mechanism == "PLAIN" { "plain.PlainLoginModule" } else { "scram.ScramLoginModule" };
        let settings = format!(
            "sasl.mechanism={mechanism}\nssl.truststore.location={}\n\
             sasl.jaas.config=org.apache.kafka.common.security.{module} required username=\"{user}\" password=\"{password}\";",
            self.file("cert.pem")
        );
        self.config("SASL_SSL", &settings)
    }

    async fn start(&self, config: ConfigBuilder) -> Result<Application, Error> {
        tracing::info!("{config:?}");
        let config: Config = config.build()?;
        tracing::info!("{config:?}");
        Application::start(self.topology.clone(), config).await
    }

    async fn count_once(&mut self, application: &Application) {
        self.bed.produce_keys("in", 1, 1).await;
        self.runs += 1;
        within(application.drain()).await.unwrap();
    }

    async fn assert_works(&mut self, config: ConfigBuilder) {
        let application = self.start(config).await.unwrap();
        self.count_once(&application).await;
        application.close().await.unwrap();
    }

    async fn failure(&self, config: ConfigBuilder) -> Error {
        // A start that cannot succeed tries for this long.
        let error = match self.start(config.set("start.timeout.ms", 3000)).await {
            Ok(application) => within(application.failed()).await,
            Err(error) => error,
        };
        tracing::info!("{error:?}");
        error
    }

    async fn tool(&self, class: &str, arguments: String) {
        let mut command = java(class);
        command.args(["--bootstrap-server", &self.bed.broker().address]).args(arguments.split(' '));
        let output = blocking(move || command.output().unwrap()).await;
        assert!(output.status.success(), "{output:?}");
    }

    async fn allow(&self, rights: &str) {
        let rights = rights.replace("APP", &self.bed.id);
        self.tool(
            "org.apache.kafka.tools.AclCommand",
            format!("--add --allow-principal User:bob {rights}"),
        )
        .await;
    }
}

async fn mutual_tls(it: &mut Secured) {
    let inline =
        |name| std::fs::read_to_string(it.file(name)).unwrap().trim().replace('\n', " \\\n  ");
    let (key, certificate, trust) = (inline("key.pem"), inline("cert.pem"), it.file("cert.pem"));
    for stores in [
        format!(
            "ssl.keystore.type=PEM\nssl.keystore.location={}\nssl.truststore.type=PEM\nssl.truststore.location={trust}",
            it.file("both.pem")
        ),
        format!(
            "ssl.keystore.key={key}\nssl.keystore.certificate.chain={certificate}\nssl.truststore.certificates={certificate}"
        ),
        format!(
            "ssl.keystore.location={}\nssl.keystore.password=p12-word\nssl.ca.location={trust}",
            it.file("both.p12")
        ),
    ] {
        it.assert_works(it.config("SSL", &stores)).await;
    }
    assert_mentions(
        &it.failure(it.config("SSL", &format!("ssl.ca.location={trust}"))).await,
        &["certificate"],
    );
    // This listener has only TLS 1.2, and the one for SASL has 1.3 too.
    let both = format!("ssl.keystore.location={}\nssl.ca.location={trust}", it.file("both.pem"));
    let newest = |config: ConfigBuilder| config.set("ssl.enabled.protocols", "TLSv1.3");
    // librdkafka words this in one of two ways, by how soon the broker's refusal arrives.
    let refused = it.failure(newest(it.config("SSL", &both))).await;
    assert_mentions(&refused, &["in state SSL_HANDSHAKE"]);
    it.assert_works(newest(it.sasl("PLAIN", "ada", PASSWORD))).await;
}

/// The rights are those of `docs/security.md`. The internal topics are there from the earlier runs.
async fn scram_with_the_least_rights(it: &mut Secured) {
    let user = format!(
        "--alter --entity-type users --entity-name bob --add-config SCRAM-SHA-512=[password={PASSWORD}]"
    );
    it.tool("org.apache.kafka.tools.ConfigCommand", user).await;
    assert_mentions(
        &it.failure(it.sasl("SCRAM-SHA-512", "bob", "wr0ng-word")).await,
        &["invalid credentials"],
    );
    it.bed.produce_keys("in", 1, 1).await;
    it.runs += 1;
    for (lack, rights) in [
        ("Topic authorization failed", "--operation Read --topic in"),
        ("Topic authorization failed", "--operation Write --topic out"),
        (
            "Topic authorization failed",
            "--operation Read --operation Write --operation DescribeConfigs --operation Delete --topic APP- --resource-pattern-type prefixed",
        ),
        ("Group authorization failed", "--operation Read --group APP"),
        (
            "Transactional Id authorization failed",
            "--operation Write --transactional-id APP- --resource-pattern-type prefixed",
        ),
    ] {
        assert_mentions(
            &it.failure(it.sasl("SCRAM-SHA-512", "bob", PASSWORD)).await,
            &[lack, "this right"],
        );
        it.allow(rights).await;
    }
    let application = it.start(it.sasl("SCRAM-SHA-512", "bob", PASSWORD)).await.unwrap();
    it.count_once(&application).await;
    let repartition = it.bed.name("moved-repartition");
    until(async || {
        it.bed.broker().watermarks(&repartition).await.iter().all(|(start, end)| start == end)
    })
    .await;
    application.close().await.unwrap();
    let line = format!("--config {} status {}", it.file("client.properties"), it.bed.id);
    assert_mentions(&crate::cli::tool(line.clone()).await.unwrap(), &["with a lag of"]);
    assert_mentions(
        &crate::cli::tool(line.replace(" status ", " reset ")).await.unwrap(),
        &["DELETE"],
    );
    // It may not ask whether there is a group `APP-v2`.
    let strays = ["KSTREAM-REDUCE-STATE-STORE-0000000002", "old", "v2-sums"]
        .map(|store| it.bed.name(&format!("{store}-changelog")));
    for stray in &strays {
        it.bed.broker().create_topic(stray, 1, &[]).await;
    }
    let config = it.sasl("SCRAM-SHA-512", "bob", PASSWORD).build().unwrap();
    let found = millbeck::Adoption::check(&it.topology, &config).await.unwrap();
    assert_eq!((&*found.orphaned, &*found.doubtful), strays.split_at(2));
    it.assert_works(it.sasl("SCRAM-SHA-512", "bob", PASSWORD).guarantee(Guarantee::AtLeastOnce))
        .await;
    a_changelogs_time_limit_is_lifted_only_with_the_right(it).await;
}

async fn a_changelogs_time_limit_is_lifted_only_with_the_right(it: &Secured) {
    let (id, builder) = (it.bed.name("windows"), StreamsBuilder::new());
    let (changelog, size) = (format!("{id}-counts-changelog"), Duration::from_secs(1));
    let settings = [("cleanup.policy", "compact,delete"), ("retention.ms", "86401000")];
    it.bed.broker().create_topic(&changelog, 1, &settings).await;
    let groups = builder.stream("in", Utf8, Utf8).group_by_key();
    let _ = groups.windowed_by(TimeWindows::tumbling(size)).count("counts");
    let topology = builder.build(Optimization::NONE).unwrap();
    it.allow(&format!("--operation Read --group {id}")).await;
    it.allow(&format!("--operation Create --topic {id}-millbeck-control")).await;
    let start = async || {
        let config = it.sasl("SCRAM-SHA-512", "bob", PASSWORD).set("application.id", &id);
        Application::start(topology.clone(), config.build().unwrap()).await
    };
    let command = format!("--alter --topic {changelog} --add-config retention.ms=-1");
    assert_mentions(
        &start().await.unwrap_err(),
        &["retention.ms=86401000", "AlterConfigs", &command],
    );
    it.tool("org.apache.kafka.tools.ConfigCommand", command).await;
    start().await.unwrap().close().await.unwrap();
}

async fn oauth_tokens_are_refreshed(it: &mut Secured) {
    let fetched = Arc::new(AtomicU32::new(0));
    let (counter, trust) = (fetched.clone(), format!("ssl.ca.location={}", it.file("cert.pem")));
    let fetch = move || {
        counter.fetch_add(1, Ordering::Relaxed);
        async {
            let expires = Timestamp::now() + Duration::from_secs(5);
            let claims =
                format!(r#"{{"sub":"ada","exp":{:.3}}}"#, expires.as_millis() as f64 / 1000.0);
            let [header, claims] =
                [r#"{"alg":"none"}"#, &claims].map(|part| URL_SAFE_NO_PAD.encode(part));
            Ok(OAuthToken::new(format!("{header}.{claims}."), "ada", expires))
        }
    };
    let application = it.start(it.config("SASL_SSL", &trust).oauth_tokens(fetch)).await.unwrap();
    it.count_once(&application).await;
    // By the fourth, the first has expired, and the broker has had every connection authenticate again.
    until(async || fetched.load(Ordering::Relaxed) >= 4).await;
    it.count_once(&application).await;
    assert!(application.stats().rollbacks == 0 || client_path() == "librdkafka");
    application.close().await.unwrap();
    let failing =
        it.config("SASL_SSL", &trust).oauth_tokens(async || anyhow::bail!("the issuer is down"));
    assert_mentions(&it.failure(failing).await, &["the issuer is down"]);
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn credentials_and_rights_work_and_no_secret_is_shown() {
    // The clients' threads log to the process's subscriber, so the test takes a process of its own.
    if std::env::var_os("SECURITY_TEST_ALONE").is_none() {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "security::credentials_and_rights"])
            .env("SECURITY_TEST_ALONE", "1");
        let output = blocking(move || command.output().unwrap()).await;
        return assert_mentions(&String::from_utf8_lossy(&output.stdout), &["ok. 1 passed"]);
    }
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt().with_env_filter("trace").with_writer(move || writer.clone()).init();
    let mut it = Secured::new().await;
    it.assert_works(it.sasl("PLAIN", "ada", PASSWORD)).await;
    assert_mentions(
        &it.failure(it.sasl("PLAIN", "ada", "wr0ng-word")).await,
        &["Invalid username or password"],
    );
    let user = format!(
        "--alter --entity-type users --entity-name ada --add-config SCRAM-SHA-256=[password={PASSWORD}]"
    );
    it.tool("org.apache.kafka.tools.ConfigCommand", user).await;
    it.assert_works(it.sasl("SCRAM-SHA-256", "ada", PASSWORD)).await;
    mutual_tls(&mut it).await;
    oauth_tokens_are_refreshed(&mut it).await;
    scram_with_the_least_rights(&mut it).await;
    it.bed.assert_counted("out", 1, it.runs).await;

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    let key = std::fs::read_to_string(it.file("key.pem")).unwrap();
    assert_mentions(&log, &["Invalid username or password", "client_keys", "librdkafka"]);
    for secret in
        [PASSWORD, "wr0ng-word", "p12-word", key.lines().nth(3).unwrap(), "eyJhbGciOiJub25lIn0"]
    {
        assert!(!log.contains(secret), "the log has {secret}");
    }
}
