use std::error::Error as _;
use std::time::Duration;

use millbeck_core::{Error, ErrorKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use schema_registry_converter::async_impl::schema_registry::{
    SrSettings, SrSettingsBuilder, post_schema,
};
use schema_registry_converter::error::SRCError;
use schema_registry_converter::schema_registry_common::{RawError, SchemaType, SuppliedSchema};
use tokio::time::{Instant, sleep};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A schema registry, which makes serdes.
///
/// Making one registers its schema, or finds the id that it has already, so writing never waits for
/// the registry. Only reading Avro of an id that is new to the serde does, and never blocks a thread.
#[derive(Clone)]
pub struct Registry {
    pub(crate) settings: SrSettings,
    patience: Duration,
}

/// The settings of a [`Registry`].
#[must_use]
pub struct RegistryBuilder {
    settings: SrSettingsBuilder,
    patience: Duration,
}

impl RegistryBuilder {
    /// Authenticates with a user name and a password.
    pub fn basic_auth(mut self, user: &str, password: &str) -> Self {
        self.settings.set_basic_authorization(user, Some(password));
        self
    }

    /// Authenticates with a bearer token.
    pub fn bearer_token(mut self, token: &str) -> Self {
        self.settings.set_token_authorization(token);
        self
    }

    /// Ignores the proxy that the environment names.
    pub fn no_proxy(mut self) -> Self {
        self.settings.no_proxy();
        self
    }

    /// How long making a serde goes on trying while the registry is out. The default is a minute.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Makes the client. It asks the registry nothing yet.
    pub fn build(mut self) -> Result<Registry, Error> {
        let failed = |cause| {
            Error::new(ErrorKind::Config, "cannot create a registry client").caused_by(cause)
        };
        Ok(Registry { settings: self.settings.build().map_err(failed)?, patience: self.patience })
    }
}

impl Registry {
    /// Starts the settings of the registry at `url`.
    pub fn builder(url: &str) -> RegistryBuilder {
        let mut settings = SrSettings::new_builder(url.trim_end_matches('/').to_owned());
        settings.set_timeout(REQUEST_TIMEOUT);
        RegistryBuilder { settings, patience: Duration::from_secs(60) }
    }

    pub(crate) async fn register(
        &self,
        subject: &str,
        kind: SchemaType,
        schema: &str,
    ) -> Result<u32, Error> {
        if matches!(subject, "" | "." | "..") {
            let message =
                format!("{subject:?} cannot name a subject in a URL: choose another name");
            return Err(Error::new(ErrorKind::Config, message));
        }
        let (began, mut pauses) = (Instant::now(), pauses());
        loop {
            let supplied = SuppliedSchema::new(None, kind.clone(), schema.to_owned());
            let cause = match post_schema(&self.settings, escaped(subject), supplied).await {
                Ok(registered) => return Ok(registered.id),
                Err(cause) => cause,
            };
            let kind = if status(&cause)
                .is_some_and(|it| (400..500).contains(&it) && it != 408 && it != 429)
            {
                ErrorKind::Config
            } else if began.elapsed() >= self.patience {
                ErrorKind::Unavailable
            } else {
                sleep(pauses.next().unwrap_or_default()).await;
                continue;
            };
            return Err(Error::new(kind, format!("cannot register a schema under {subject:?}"))
                .caused_by(reason(cause)));
        }
    }
}

/// The client puts a subject into its URL as it is, but for slashes.
pub(crate) fn escaped(subject: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(subject, RESERVED).to_string()
}

pub(crate) fn pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(FIRST_PAUSE), |pause| Some((*pause * 2).min(LONGEST_PAUSE)))
}

/// The registry's own account of an error. One from a proxy or a broken connection has none.
fn answer(error: &SRCError) -> Option<&RawError> {
    error.source()?.downcast_ref()
}

pub(crate) fn error_code(error: &SRCError) -> Option<u32> {
    Some(answer(error)?.error_code)
}

/// The client's own text says the registry's twice, among its flags.
pub(crate) fn reason(error: SRCError) -> anyhow::Error {
    match answer(&error) {
        Some(it) => anyhow::anyhow!("the registry answered {}: {}", it.error_code, it.message),
        None => error.into(),
    }
}

/// A code is an HTTP status, or one with two more digits.
fn status(error: &SRCError) -> Option<u32> {
    error_code(error).map(|code| if code >= 1000 { code / 100 } else { code })
}

// Its settings hold secrets.
millbeck_core::debug_by_name!(Registry);

millbeck_core::debug_by_name!(RegistryBuilder);
