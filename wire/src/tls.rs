//! TLS for the connections to brokers. It is OpenSSL's, as librdkafka's is, so both trust the same
//! certificates.

use std::fs;
use std::path::Path;
use std::pin::Pin;

use anyhow::{Context, Result, ensure};
use openssl::pkcs12::Pkcs12;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{
    Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslVerifyMode, SslVersion,
};
use openssl::x509::X509;
use openssl::x509::verify::X509CheckFlags;
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

/// Whom a client trusts, and who it says that it is. The fields are named after librdkafka's `ssl.`
/// properties: a `location` is a path, and a `pem` is the text itself.
#[derive(Clone, Default)]
pub struct Tls {
    /// A file or a directory of trusted certificates. With neither this nor `ca_pem`, the system's count.
    pub ca_location: Option<String>,
    /// Trusted certificates.
    pub ca_pem: Option<String>,
    /// The client's certificate, followed by its chain.
    pub certificate_location: Option<String>,
    /// The same, as text.
    pub certificate_pem: Option<String>,
    /// The client's private key.
    pub key_location: Option<String>,
    /// The same, as text.
    pub key_pem: Option<String>,
    /// The password of that key.
    pub key_password: Option<String>,
    /// A PKCS12 file with the client's key and certificates.
    pub keystore_location: Option<String>,
    /// The password of that file.
    pub keystore_password: Option<String>,
    /// Whether a broker's certificate may be for another host.
    pub skips_host_name: bool,
    /// Whether TLS 1.2 is ruled out.
    pub needs_version_1_3: bool,
}

millbeck_core::debug_by_name!(Tls);

fn read(path: &str) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {path:?}"))
}

fn pem(text: &Option<String>, location: &Option<String>) -> Result<Option<Vec<u8>>> {
    match (text, location) {
        (Some(text), _) => Ok(Some(text.clone().into_bytes())),
        (None, location) => location.as_deref().map(read).transpose(),
    }
}

impl Tls {
    /// Reads the files that the settings name.
    pub(crate) fn context(&self) -> Result<SslContext> {
        let mut context = SslContext::builder(SslMethod::tls_client())?;
        let least = if self.needs_version_1_3 { SslVersion::TLS1_3 } else { SslVersion::TLS1_2 };
        context.set_min_proto_version(Some(least))?;
        context.set_verify(SslVerifyMode::PEER);
        // An async write is retried from wherever the caller's buffer is by then.
        context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
        context.set_read_ahead(true);
        self.trust(&mut context).context("cannot load the trusted certificates")?;
        if let Some((key, chain)) = self.identity().context("cannot load the client's key")? {
            let mut chain = chain.into_iter();
            context.set_certificate(&*chain.next().context("the client has no certificate")?)?;
            chain.try_for_each(|issuer| context.add_extra_chain_cert(issuer))?;
            context.set_private_key(&key)?;
        }
        Ok(context.build())
    }

    fn trust(&self, context: &mut SslContextBuilder) -> Result<()> {
        if let Some(text) = &self.ca_pem {
            for certificate in X509::stack_from_pem(text.as_bytes())? {
                context.cert_store_mut().add_cert(certificate)?;
            }
        }
        match self.ca_location.as_deref().map(Path::new) {
            Some(path) if path.is_dir() => context.load_verify_locations(None, Some(path))?,
            Some(path) => context.set_ca_file(path)?,
            None if self.ca_pem.is_none() => context.set_default_verify_paths()?,
            None => {}
        }
        Ok(())
    }

    /// The client's private key, and its certificate followed by the issuers'.
    fn identity(&self) -> Result<Option<(PKey<Private>, Vec<X509>)>> {
        let [key_password, keystore_password] =
            [&self.key_password, &self.keystore_password].map(|it| it.as_deref().unwrap_or(""));
        // The `openssl` crate would panic.
        ensure!(!key_password.contains('\0'), "its password has a zero character");
        ensure!(!keystore_password.contains('\0'), "its password has a zero character");
        if let Some(path) = &self.keystore_location {
            let store = Pkcs12::from_der(&read(path)?)?.parse2(keystore_password)?;
            let chain = store.cert.into_iter().chain(store.ca.into_iter().flatten()).collect();
            return Ok(Some((store.pkey.context("the key store has no key")?, chain)));
        }
        let chain = pem(&self.certificate_pem, &self.certificate_location)?;
        let Some((key, chain)) = pem(&self.key_pem, &self.key_location)?.zip(chain) else {
            return Ok(None);
        };
        let key = PKey::private_key_from_pem_passphrase(&key, key_password.as_bytes())?;
        Ok(Some((key, X509::stack_from_pem(&chain)?)))
    }

    /// Makes the handshake with the broker at `host`.
    pub(crate) async fn secure(
        &self,
        context: &SslContext,
        host: &str,
        stream: TcpStream,
    ) -> Result<SslStream<TcpStream>> {
        let (mut session, ip) = (Ssl::new(context)?, host.parse().ok());
        if ip.is_none() {
            session.set_hostname(host)?;
        }
        if !self.skips_host_name {
            let checks = session.param_mut();
            checks.set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS);
            match ip {
                Some(ip) => checks.set_ip(ip)?,
                None => checks.set_host(host)?,
            }
        }
        let mut stream = SslStream::new(session, stream)?;
        let outcome = Pin::new(&mut stream).connect().await;
        let verdict = stream.ssl().verify_result();
        outcome
            .with_context(|| format!("the TLS handshake failed (its certificate: {verdict})"))?;
        Ok(stream)
    }
}
