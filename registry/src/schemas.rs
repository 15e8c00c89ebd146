//! Avro schemas by id, fetched in the background for as long as it takes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::{Result, anyhow, ensure};
use apache_avro::Schema;
use millbeck_core::serdes::Pending;
use schema_registry_converter::async_impl::schema_registry::{
    get_referenced_schema, get_schema_by_id,
};
use schema_registry_converter::error::SRCError;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::time::{Duration, Instant, sleep};

use crate::Registry;
use crate::registry::{error_code, escaped, pauses, reason};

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
    aliases: Aliases,
    known: Mutex<HashMap<u32, Known>>,
}

impl Schemas {
    /// For a serde whose own schema is `reader`.
    pub fn new(registry: &Registry, reader: &str) -> Arc<Self> {
        Arc::new(Self {
            registry: registry.clone(),
            runtime: Handle::current(),
            aliases: aliases(reader),
            known: Mutex::default(),
        })
    }

    fn known(&self) -> MutexGuard<'_, HashMap<u32, Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(self: &Arc<Self>, id: u32) -> Result<Arc<Written>> {
        ensure!(i32::try_from(id).is_ok(), "no schema can have the id {id}");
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
                Ok(texts) => Some(Ok(texts)),
                Err(error) if error_code(&error) == Some(SCHEMA_NOT_FOUND) => {
                    denials += 1;
                    (denials == DENIALS).then(|| Err(anyhow!("the registry does not have it")))
                }
                Err(error) => {
                    let error = reason(error);
                    tracing::warn!(
                        "records wait for the schema {id}, which cannot be fetched yet: {error}"
                    );
                    None
                }
            };
            let Some(schemas) = schemas.upgrade() else { return };
            if let Some(texts) = outcome {
                let outcome = texts.and_then(|texts| parse(texts, &schemas.aliases));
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

/// All that the schema refers to, each after those that it refers to itself, and then the schema.
async fn texts(registry: &Registry, id: u32) -> Result<Vec<String>, SRCError> {
    let (mut texts, mut seen) = (Vec::new(), BTreeSet::new());
    let mut path = vec![get_schema_by_id(id, &registry.settings).await?];
    while let Some(schema) = path.last_mut() {
        match schema.references.pop().filter(|_| seen.len() < MOST_REFERENCES) {
            Some(mut it) if seen.insert((it.subject.clone(), it.version)) => {
                it.subject = escaped(&it.subject);
                path.push(get_referenced_schema(&registry.settings, &it).await?);
            }
            Some(_) => {}
            None => texts.extend(path.pop().map(|done| done.schema)),
        }
    }
    Ok(texts)
}

fn parse(texts: Vec<String>, aliases: &Aliases) -> Result<Written> {
    ensure!(texts.len() <= MOST_REFERENCES, "it refers to {MOST_REFERENCES} others or more");
    let mut texts = texts.iter().map(|text| renamed(text, aliases)).collect::<Result<Vec<_>>>()?;
    let (schema, references) =
        Schema::parse_str_with_list(&texts.pop().unwrap_or_default(), texts)?;
    Ok(Written { schema, references })
}

/// A field's name, by its record's name and an alias of it.
type Aliases = BTreeMap<(String, String), String>;

/// Visits each field of each record in a schema, with the record's name.
fn each_field(schema: &mut Value, visit: &mut impl FnMut(&str, &mut Value)) {
    let record = schema["name"]
        .as_str()
        .and_then(|name| name.rsplit('.').next())
        .unwrap_or_default()
        .to_owned();
    let fields = schema.get_mut("fields").and_then(Value::as_array_mut);
    fields
        .into_iter()
        .flatten()
        .filter(|field| field.is_object())
        .for_each(|field| visit(&record, field));
    match schema {
        Value::Array(parts) => parts.iter_mut().for_each(|part| each_field(part, visit)),
        Value::Object(parts) => parts.values_mut().for_each(|part| each_field(part, visit)),
        _ => {}
    }
}

fn aliases(reader: &str) -> Aliases {
    let mut aliases = Aliases::new();
    each_field(&mut serde_json::from_str(reader).unwrap_or_default(), &mut |record, field| {
        for alias in field["aliases"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            aliases.insert(
                (record.into(), alias.into()),
                field["name"].as_str().unwrap_or(alias).into(),
            );
        }
    });
    aliases
}

/// apache-avro matches fields by name alone, and would give one that was renamed its default.
fn renamed(writer: &str, aliases: &Aliases) -> Result<String> {
    let mut schema = serde_json::from_str(writer)?;
    each_field(&mut schema, &mut |record, field| {
        if let Some(name) =
            field["name"].as_str().and_then(|old| aliases.get(&(record.into(), old.into())))
        {
            field["name"] = name.as_str().into();
        }
    });
    Ok(schema.to_string())
}
