use super::*;

const PLAIN: &str = "application.id=orders\nbootstrap.servers=a:9092,b:9092\nprocessing.guarantee=exactly_once_v2\n\
    commit.interval.ms=250\nstate.dir=/var/lib/größe\nreplication.factor=3\nsession.timeout.ms=6000\n\
    producer.transaction.timeout.ms=20000\nconsumer.fetch.max.wait.ms=20\ntopic.min.insync.replicas=2\n";

fn load(bytes: &[u8]) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    ConfigBuilder::default()
        .properties_file(&file)
        .and_then(ConfigBuilder::build)
        .map_err(|error| error.to_string())
}

fn with(lines: &str) -> Result<Config, String> {
    load(format!("{PLAIN}{lines}").as_bytes())
}

fn everything(config: &Config) -> String {
    format!("{config:?} {:?}", config.clients)
}

fn property<'a>(config: &'a Config, client: Client, key: &str) -> Option<&'a str> {
    config.client_properties(client).get(key).map(String::as_str)
}

#[test]
fn a_file_and_the_typed_builder_agree() {
    let typed = Config::builder("orders")
        .bootstrap_servers("a:9092,b:9092")
        .guarantee(Guarantee::ExactlyOnce)
        .commit_interval(Duration::from_millis(250))
        .state_dir("/var/lib/größe")
        .replication_factor(3)
        .session_timeout(Duration::from_secs(6))
        .transaction_timeout(Duration::from_secs(20))
        .set("consumer.fetch.max.wait.ms", 20)
        .set("topic.min.insync.replicas", 2);
    let config = with("").unwrap();
    assert_eq!(everything(&config), everything(&typed.build().unwrap()));
    assert_eq!(
        (
            config.commit_interval.as_millis(),
            config.transaction_timeout.as_secs(),
            config.session_timeout.as_secs()
        ),
        (250, 20, 6)
    );
    assert_eq!(
        (config.replication_factor, config.topic_config["min.insync.replicas"].as_str()),
        (3, "2")
    );
}

#[test]
fn how_a_file_was_saved_changes_nothing() {
    let texts = [
        format!("\u{feff}{PLAIN}"),
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace('=', ": "),
        PLAIN.replace('=', " = "),
        PLAIN.replace('\n', " \t\n\n  "),
        PLAIN.replace('\n', "\n# a comment\n! application.id=other \\\n"),
        format!("# state.dir=C:\\users\\me\n{} \\\n", PLAIN.trim_end()),
        PLAIN.replace(',', ",\\\r\n\t  "),
        format!("\u{feff}# C:\\users\r\t! \\u12\r\n{}\\", PLAIN.trim_end()),
        PLAIN.replace('ö', "\\u00f6").trim_end().to_owned(),
    ];
    let expected = everything(&with("").unwrap());
    for bytes in texts.map(String::into_bytes) {
        assert_eq!(
            load(&bytes).map(|config| everything(&config)).as_ref(),
            Ok(&expected),
            "{:?}",
            String::from_utf8_lossy(&bytes)
        );
    }
}

#[test]
fn javas_escapes_are_read_and_another_encoding_is_named() {
    let pairs = file::parse(br"a\:b = \ud83d\ude00 \\ud83d \u00df\=\t").unwrap();
    assert_eq!(pairs, [("a:b".into(), "😀 \\ud83d ß=\t".into())]);
    assert!(with(r"state.dir=C:\users").unwrap_err().contains("line_number = 11"));
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in
        [utf16(&format!("\u{feff}{PLAIN}")), utf16("a=b"), PLAIN.chars().map(|c| c as u8).collect()]
    {
        assert!(load(&bytes).unwrap_err().contains("save it as UTF-8"));
    }
}

#[test]
fn a_security_setting_is_honoured_or_refused() {
    let oauth = "sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url=https://issuer.invalid\n\
                 sasl.jaas.config=a.OAuthBearerLoginModule required clientId=a clientSecret=s3cret";
    assert!(with(oauth).unwrap().bearer.fetch.is_some());
    for (lines, expected) in [
        ("ssl.enabled.protocols=TLSv1.2".into(), "must have TLSv1.3"),
        ("ssl.protocol=TLSv1.2".into(), "can only be TLSv1.3"),
        ("ssl.provider=BCFIPS".into(), "OpenSSL"),
        ("ssl.secure.random.implementation=DRBG".into(), "OpenSSL"),
        ("ssl.trustmanager.algorithm=Mine".into(), "can only be PKIX"),
        ("sasl.jaas.config=a.ScramLoginModule required username=a password=s3cret tokenauth=true;".into(), "delegation tokens"),
        ("sasl.jaas.config=a.IAMLoginModule required awsRoleArn=a;\nbootstrap.servers=a.eu-west-1.amazonaws.com:1".into(), "aws"),
        ("sasl.mechanism=OAUTHBEARER".into(), "`ConfigBuilder::oauth_tokens`"),
        ("sasl.oauthbearer.jwt.retriever.class=org.apache.kafka.common.security.oauthbearer.FileJwtRetriever".into(), "cannot be loaded"),
        (oauth.replace("clientId=a", ""), "client.id"),
        (oauth.replace("https:", "file:"), "http://"),
        (format!("{oauth} extension_auth=a"), "extension \"auth\""),
        (format!("{oauth} ssl.truststore.location=trust.jks"), "keytool"),
        (format!("{oauth} ssl.cipher.suites=a"), "not supported: ssl.cipher.suites"),
        ("ssl.enabled.protocols=TLSv1.3\nlibrdkafka.ssl.cipher.suites=HIGH".into(), "would allow TLSv1.2"),
        (format!("{oauth}\nproducer.sasl.oauthbearer.scope=a"), "share one token"),
    ] {
        let message = with(&lines).expect_err(&lines);
        assert!(message.contains(expected) && !message.contains("s3cret"), "{lines}: {message}");
    }
}

#[test]
fn the_defaults_are_safe() {
    let builder = Config::builder("app").bootstrap_servers("a:1");
    let (plain, lax) = (
        builder.clone().build().unwrap(),
        builder.clone().guarantee(Guarantee::AtLeastOnce).build().unwrap(),
    );
    assert_eq!((plain.guarantee, plain.commit_interval.as_millis()), (Guarantee::ExactlyOnce, 100));
    assert_eq!((lax.commit_interval.as_millis(), lax.read_committed), (30_000, true));
    let rare = builder.commit_interval(Duration::from_secs(30)).build().unwrap();
    assert_eq!(
        [plain.transaction_timeout, rare.transaction_timeout].map(|it| it.as_secs()),
        [10, 60]
    );
    assert_eq!((plain.task.max_idle, plain.task.record_cache), (Some(Duration::ZERO), true));
    let changed = with("max.task.idle.ms=-1\nstatestore.cache.max.bytes=0").unwrap();
    assert_eq!((changed.task.max_idle, changed.task.record_cache), (None, false));
}

#[test]
fn mistakes_are_named() {
    for (line, expected) in [
        (
            "comit.interval.ms=1",
            "\"comit.interval.ms\" is not a known key: the nearest is commit.interval.ms",
        ),
        ("Application.ID=x", "the nearest is application.id"),
        ("bootstrap.server=x", "the nearest is bootstrap.servers"),
        ("producer.lingre.ms=1", "the nearest is producer.linger.ms"),
        ("consumr.auto.offset.reset=latest", "the nearest is consumer.auto.offset.reset"),
        ("consumer.linger.ms=1", "is not a known key"),
        ("topic.retension.ms=1", "the nearest is topic.retention.ms"),
        (
            "commit.interval.ms=1s",
            "commit.interval.ms is \"1s\", and must be a whole number, 0 or more",
        ),
        ("commit.interval.ms=20000", "less than transaction.timeout.ms"),
        ("processing.guarantee=exactly_twice", "must be one of at_least_once, exactly_once_v2"),
        ("application.id=a/b", "not a valid application.id"),
        ("application.id=", "application.id is missing"),
        ("bootstrap.servers=", "bootstrap.servers is missing"),
        ("replication.factor=0", "replication.factor must be 1 or more"),
        ("producer.acks=1", "producer.acks can only be all or -1"),
        ("enable.idempotence=false", "can only be true"),
        ("group.protocol=consumer", "can only be classic"),
        ("isolation.level=read_uncommitted", "needs isolation.level=read_committed"),
        ("default.timestamp.extractor=com.example.Time", "`TimestampExtractor`"),
        (
            "processing.exception.handler=com.example.Skip",
            "com.example.Skip, which cannot be loaded: give `ConfigBuilder::error_policy`",
        ),
        ("default.value.serde=io.confluent.Avro", "`Serde`"),
        ("producer.partitioner.class=com.example.Route", "`Sink::partitioner`"),
        ("consumer.interceptor.classes=com.example.Spy", "`Processor`"),
        ("task.assignor.class=com.example.Mine", "places tasks itself"),
        ("sasl.login.callback.handler.class=com.example.Login", "`ConfigBuilder::oauth_tokens`"),
        (
            "sasl.oauthbearer.token.endpoint.url=https://example.com",
            "needs sasl.mechanism=OAUTHBEARER",
        ),
        ("config.providers=file", "`ConfigBuilder::set`"),
        ("dsl.store.format=headers", "dsl.store.format=HEADERS"),
        ("input.topic=orders", "`ConfigBuilder::unset`"),
        ("producer.compression.type=zip", "zip"),
        ("librdkafka.no.such.thing=1", "no.such.thing"),
        ("producer.librdkafka.request.required.acks=1", "cannot be set"),
        ("ssl.truststore.location=/etc/trust.jks", "keytool -list -rfc"),
        ("ssl.keystore.location=/etc/key.jks", "keytool -importkeystore"),
        (
            "sasl.jaas.config=com.example.OwnLoginModule required;",
            "PlainLoginModule, ScramLoginModule",
        ),
    ] {
        let message = with(line).expect_err(line);
        assert!(message.contains(expected), "{line}: {message}");
    }
    let missing = ConfigBuilder::default().properties_file("no/such/file").unwrap_err();
    assert!(missing.to_string().contains("no/such/file"), "{missing}");
}

#[test]
fn the_narrowest_prefix_wins() {
    let config = with(
        "fetch.min.bytes=1\nconsumer.fetch.min.bytes=2\nrestore.consumer.fetch.min.bytes=3\nglobal.consumer.fetch.min.bytes=4\nbatch.size=7\n\
         producer.buffer.memory=2048\nadmin.client.id=x\nproducer.librdkafka.batch.num.messages=5\nnum.stream.threads=4\n\
         topic.confluent.placement.constraints={}",
    );
    let config = config.unwrap();
    assert_eq!(
        Client::ALL.map(|client| property(&config, client, "fetch.min.bytes")),
        [Some("2"), Some("3"), Some("4"), None, None]
    );
    assert_eq!(
        Client::ALL.map(|client| property(&config, client, "batch.size")),
        [None, None, None, Some("7"), None]
    );
    assert_eq!(
        Client::ALL.map(|client| property(&config, client, "client.id")),
        [None, None, None, None, Some("x")]
    );
    assert_eq!(
        Client::ALL.map(|client| property(&config, client, "batch.num.messages")),
        [None, None, None, Some("5"), None]
    );
    assert_eq!(property(&config, Client::MainConsumer, "fetch.wait.max.ms"), Some("20"));
    assert_eq!(property(&config, Client::Producer, "queue.buffering.max.kbytes"), Some("2"));
    assert_eq!(config.task.max_record_bytes, 2048);

    let earlier =
        Config::builder("app").bootstrap_servers("a:1").set("consumer.auto.offset.reset", "latest");
    assert_eq!(
        earlier.offset_reset(OffsetReset::Fail).build().unwrap().offset_reset,
        Some(OffsetReset::Fail)
    );
}

#[test]
fn security_settings_reach_every_client_and_no_log() {
    let config = with(
        r#"security.protocol=SASL_SSL
sasl.mechanism=SCRAM-SHA-512
sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
    username='ada' password="s3cret \\"; username=x";
ssl.truststore.type=PEM
ssl.truststore.location=/etc/ca
ssl.keystore.location=/etc/me.p12
ssl.keystore.password=s3cret
ssl.endpoint.identification.algorithm="#,
    );
    let config = config.unwrap();
    for client in Client::ALL {
        let keys = [
            "sasl.username",
            "sasl.password",
            "ssl.ca.location",
            "ssl.keystore.location",
            "ssl.endpoint.identification.algorithm",
        ];
        assert_eq!(
            keys.map(|key| property(&config, client, key).unwrap()),
            ["ada", "s3cret \"; username=x", "/etc/ca", "/etc/me.p12", "none"]
        );
    }
    let builder = Config::builder("app")
        .set("sasl.pasword", "s3cret")
        .set("MIIEs3cret+/", "")
        .set("sasl.jaas.config", "Other password=s3cret");
    let shown = format!("{config:?} {builder:?} {}", builder.clone().build().unwrap_err());
    assert!(!shown.contains("s3cret"), "{shown}");
}

#[test]
fn topology_optimization_has_javas_values_and_default() {
    use millbeck_core::Optimization;

    let chosen =
        |value: &str| with(&format!("topology.optimization={value}")).map(|it| it.optimization());
    assert_eq!(with("").unwrap().optimization(), Optimization::NONE);
    assert_eq!(chosen("all"), Ok(Optimization::ALL));
    let two = chosen("merge.repartition.topics, single.store.self.join").unwrap();
    assert!(two.merge_repartitions && two.single_store_self_join && !two.reuse_source_topics);
    assert!(
        chosen("all,merge.repartition.topics")
            .unwrap_err()
            .contains("must be none, all, or a list")
    );
}

#[test]
fn tags_and_the_server_are_checked() {
    let base =
        || Config::builder("app").bootstrap_servers("unused").zone("a").set("client.tag.rack", 7);
    assert_eq!(base().build().unwrap().tags.len(), 2);
    let listing = |tags| base().set("rack.aware.assignment.tags", tags).build();
    assert_eq!(listing("zone").unwrap().tags, [("zone".into(), "a".into())].into());
    assert!(listing("zone, cell").unwrap_err().to_string().contains("client.tag.cell"));
    assert!(base().application_server("[::1]:80").build().is_ok());
    assert!(
        base().application_server("host").build().unwrap_err().to_string().contains("host:port")
    );
}

#[test]
fn every_key_of_javas_is_known_behind_each_prefix_and_its_default_is_taken() {
    let (mut checked, mut refused) = (0, BTreeSet::new());
    for line in include_str!("../../../tests/data/java-settings.tsv").lines().skip(1) {
        let fields = Vec::from_iter(line.split('\t'));
        let prefixes: &[&str] = match fields[0] {
            "StreamsConfig" => &[""],
            "ProducerConfig" => &["", "producer."],
            "AdminClientConfig" => &["", "admin."],
            _ => &["", "consumer.", "main.consumer.", "restore.consumer.", "global.consumer."],
        };
        for key in prefixes.iter().map(|prefix| format!("{prefix}{}", fields[1])) {
            let value = fields.get(2).unwrap_or(&"");
            let known = keys::check(&key, value).err();
            assert!(!known.is_some_and(|mistake| mistake.contains("known key")), "{key}");
            let config = Config::builder("app").bootstrap_servers("a:1").set(&key, value);
            // One prefix is enough for the slower test.
            if !value.is_empty()
                && key.ends_with(&format!("{}{}", prefixes[prefixes.len() - 1], fields[1]))
            {
                refused.extend(config.build().err().map(|_| fields[1]));
            }
            checked += 1;
        }
    }
    // That is the plain consumer's default, and not that of Kafka Streams.
    assert_eq!(refused, ["enable.auto.commit"].into());
    assert!(checked > 1000, "{checked}");
}

#[test]
fn a_file_of_javas_is_taken_as_it_is() {
    let lines = "default.key.serde=org.apache.kafka.common.serialization.Serdes$StringSerde
dsl.store.suppliers.class=org.apache.kafka.streams.state.BuiltInDslStoreSuppliers$InMemoryDslStoreSuppliers
task.assignor.class=org.apache.kafka.streams.processor.assignment.assignors.StickyTaskAssignor
rocksdb.config.setter=com.example.Tuning
upgrade.from=3.4
group.protocol=streams
group.id=other
admin.retries=0
client.id=
interceptor.classes=
dsl.store.format=DEFAULT
processing.guarantee=exactly_once
schema.registry.url=http://registry";
    assert_eq!(everything(&with(lines).unwrap()), everything(&with("").unwrap()));
    assert_eq!(
        with("statestore.uncommitted.max.bytes=-1").unwrap().uncommitted_max_bytes,
        usize::MAX
    );
    assert_eq!(with("session.timeout.ms=120000").unwrap().join_timeout.as_secs(), 135);
    let own = Config::builder("app").bootstrap_servers("a:1").set("input.topic", "orders");
    assert!(own.clone().build().is_err() && own.unset("input.topic").build().is_ok());
}

#[test]
fn requests_for_metadata_take_the_request_timeout_within_the_starts() {
    let seconds = |config: ConfigBuilder| config.build().unwrap().request_timeout().as_secs();
    let plain = || Config::builder("app").bootstrap_servers("a:1");
    let patient = || plain().set("request.timeout.ms", 30_000);
    assert_eq!(
        [plain(), patient(), patient().set("start.timeout.ms", 60_000)].map(seconds),
        [5, 15, 30]
    );
}

#[test]
fn what_only_librdkafka_can_honour_selects_its_path() {
    let path = |lines: &str| with(lines).map(|config| config.client_path);
    let because = |setting: &str| Ok(super::ClientPath::Librdkafka { because: setting.into() });
    let plain =
        "security.protocol=SASL_SSL\nsasl.mechanism=PLAIN\nsasl.username=a\nsasl.password=b";
    for usual in ["", "client.path=batch", "client.dns.lookup=use_all_dns_ips", plain] {
        assert_eq!(path(usual), Ok(super::ClientPath::Batch), "{usual}");
    }
    let canonical = "client.dns.lookup=resolve_canonical_bootstrap_servers_only";
    assert_eq!(path("client.path=librdkafka"), because("client.path"));
    assert_eq!(
        path("producer.librdkafka.batch.num.messages=5"),
        because("librdkafka.batch.num.messages")
    );
    assert_eq!(path(canonical), because(canonical));
    if cfg!(feature = "kerberos") {
        assert_eq!(path("security.protocol=SASL_SSL"), because("sasl.mechanism=GSSAPI"));
    }
    let refusal = path("client.path=batch\nlibrdkafka.socket.keepalive.enable=true").unwrap_err();
    assert!(
        refusal.contains("only librdkafka can honour librdkafka.socket.keepalive.enable"),
        "{refusal}"
    );
}
