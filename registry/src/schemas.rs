//! Avro schemas by id, fetched in the background for as long as it takes.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::{Result, anyhow, ensure};
use apache_avro::Schema;
use millbeck_core::serdes::Pending;
use schema_registry_converter::async_impl::schema_registry::{
    get_referenced_schema, get_schema_by_id,
};
use schema_registry_converter::error::SRCError;
use tokio::runtime::Handle;
use tokio::time::{Duration, Instant, sleep};

use crate::Registry;
use crate::registry::{error_code, pauses};

/// The only answer that makes a record a bad one. Any other failure may be the registry's.
const SCHEMA_NOT_FOUND: u32 = 40403;
/// A replica of the registry can be a moment behind, so an unknown id is asked for this often.
const DENIALS: usize = 4;
/// How long an id counts as unknown after that.
const DENIAL_LIFETIME: Duration = Duration::from_secs(60);
/// Damaged records can name any number of ids.
const MOST_IDS: usize = 10_000;
const MOST_REFERENCES: usize = 1000;

/// A schema, and those that it refers to.
pub(crate) struct Written {
    pub schema: Schema,
    pub references: Vec<Schema>,
}

enum Known {
    Fetching,
    Found(Arc<Written>),
    Unusable(String, Instant),
}

pub(crate) struct Schemas {
    registry: Registry,
    runtime: Handle,
    known: Mutex<HashMap<u32, Known>>,
}

impl Schemas {
    pub fn new(registry: &Registry) -> Arc<Self> {
        Arc::new(Self {
            registry: registry.clone(),
            runtime: Handle::current(),
            known: Mutex::default(),
        })
    }

    fn known(&self) -> MutexGuard<'_, HashMap<u32, Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(self: &Arc<Self>, id: u32) -> Result<Arc<Written>> {
        let mut known = self.known();
        match known.get(&id) {
            Some(Known::Found(written)) => return Ok(written.clone()),
            Some(Known::Unusable(why, since)) if since.elapsed() < DENIAL_LIFETIME => {
                return Err(anyhow!("its schema, {id}, cannot be used: {why}"));
            }
            Some(Known::Fetching) => {}
            _ => {
                if known.len() >= MOST_IDS {
                    known.retain(|_, known| matches!(known, Known::Fetching));
                }
                known.insert(id, Known::Fetching);
                self.runtime.spawn(Self::fetch(Arc::downgrade(self), self.registry.clone(), id));
            }
        }
        Err(Pending::new(format!("the registry's schema {id}")).into())
    }

    async fn fetch(schemas: Weak<Self>, registry: Registry, id: u32) {
        let mut denials = 0;
        for pause in pauses() {
            let outcome = match texts(&registry, id).await {
                Ok(texts) => Some(parse(&texts)),
                Err(error) if error_code(&error) == Some(SCHEMA_NOT_FOUND) => {
                    denials += 1;
                    (denials == DENIALS).then(|| Err(anyhow!("the registry does not have it")))
                }
                Err(error) => {
                    tracing::warn!(
                        "records wait for the schema {id}, which cannot be fetched yet: {error}"
                    );
                    None
                }
            };
            let Some(schemas) = schemas.upgrade() else { return };
            if let Some(outcome) = outcome {
                let unusable = |cause| Known::Unusable(format!("{cause:#}"), Instant::now());
                schemas
                    .known()
                    .insert(id, outcome.map_or_else(unusable, |it| Known::Found(Arc::new(it))));
                return;
            }
            drop(schemas);
            sleep(pause).await;
        }
    }
}

/// The schema, and then all that it refers to.
async fn texts(registry: &Registry, id: u32) -> Result<Vec<String>, SRCError> {
    let schema = get_schema_by_id(id, &registry.settings).await?;
    let (mut texts, mut wanted, mut seen) =
        (vec![schema.schema], schema.references, BTreeSet::new());
    while let Some(reference) = wanted.pop().filter(|_| texts.len() <= MOST_REFERENCES) {
        if seen.insert((reference.subject.clone(), reference.version)) {
            let referred = get_referenced_schema(&registry.settings, &reference).await?;
            texts.push(referred.schema);
            wanted.extend(referred.references);
        }
    }
    Ok(texts)
}

fn parse(texts: &[String]) -> Result<Written> {
    ensure!(texts.len() <= MOST_REFERENCES, "it refers to more than {MOST_REFERENCES} others");
    // Each comes after those that it refers to.
    let (schema, references) = Schema::parse_str_with_list(&texts[0], texts[1..].iter().rev())?;
    Ok(Written { schema, references })
}
