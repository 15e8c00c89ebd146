//! `Postgres`: where a server is, and how to connect to it.

use anyhow::Result;
use millbeck_core::{Error, ErrorKind};
use openssl::error::ErrorStack;
use openssl::ssl::{SslConnector, SslMethod};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;
use postgres_openssl::MakeTlsConnector;
use tokio::task::JoinSet;
use tokio_postgres::{Client, Config};

use crate::errors::classify;

/// A PostgreSQL server, and the credentials for it. [`append_to`](Self::append_to) and
/// [`upsert_into`](Self::upsert_into) describe a table in it, for a database sink.
///
/// The manual's page on databases has an example.
#[derive(Clone)]
pub struct Postgres {
    config: Config,
    tls: MakeTlsConnector,
}

millbeck_core::debug_by_name!(Postgres);

/// A connection. Dropping it closes the socket at once, so the server rolls its transaction back.
pub(crate) struct Session {
    pub client: Client,
    _socket: JoinSet<Result<(), tokio_postgres::Error>>,
}

impl Postgres {
    /// Takes a URL such as `postgresql://user:password@host/database`, or `key=value` pairs as libpq writes
    /// them. Nothing connects yet.
    ///
    /// TLS is used if the server offers it. `sslmode=require` insists on that, and `sslmode=disable` turns it
    /// off. With TLS, the server's certificate and name are always verified.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the text is not valid or names no host. The error quotes none of the text.
    pub fn new(connection: &str) -> Result<Self, Error> {
        // The parser's own error can quote a part of the password.
        let parsed = connection.parse::<Config>().ok();
        let has_host = |it: &Config| !(it.get_hosts().is_empty() && it.get_hostaddrs().is_empty());
        let mut config = parsed.filter(has_host).ok_or_else(|| {
            Error::new(ErrorKind::Config, "PostgreSQL's connection string is not valid").advise(
                "Write postgresql://user:password@host:port/database, with special characters \
                 percent-encoded. sslmode can be disable, prefer or require, and the last two verify the server",
            )
        })?;
        if config.get_application_name().is_none() {
            config.application_name("millbeck");
        }
        Ok(Self { config, tls: connector(Vec::new()).map_err(no_tls)? })
    }

    /// Sets the password, so that it need not be in the connection string.
    #[must_use]
    pub fn password(mut self, password: impl AsRef<[u8]>) -> Self {
        self.config.password(password);
        self
    }

    /// Trusts the certificate authorities in `pem`, in place of the system's.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if `pem` holds no certificate.
    pub fn trust(self, pem: &[u8]) -> Result<Self, Error> {
        let authorities = X509::stack_from_pem(pem).ok().filter(|all| !all.is_empty());
        let authorities = authorities.ok_or_else(|| {
            Error::new(ErrorKind::Config, "the certificates to trust for PostgreSQL are not PEM")
        })?;
        Ok(Self { tls: connector(authorities).map_err(no_tls)?, ..self })
    }

    pub(crate) async fn connect(&self) -> Result<Session> {
        let (client, traffic) = self.config.connect(self.tls.clone()).await.map_err(classify)?;
        let mut socket = JoinSet::new();
        socket.spawn(traffic);
        Ok(Session { client, _socket: socket })
    }
}

/// A connector that verifies the server, against the system's authorities if `authorities` is empty.
fn connector(authorities: Vec<X509>) -> Result<MakeTlsConnector, ErrorStack> {
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    if !authorities.is_empty() {
        let mut store = X509StoreBuilder::new()?;
        authorities.into_iter().try_for_each(|authority| store.add_cert(authority))?;
        builder.set_cert_store(store.build());
    }
    Ok(MakeTlsConnector::new(builder.build()))
}

fn no_tls(cause: ErrorStack) -> Error {
    Error::new(ErrorKind::Config, "cannot set up TLS for PostgreSQL").caused_by(cause)
}
