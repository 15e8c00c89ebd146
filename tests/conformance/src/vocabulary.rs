//! The user functions that a case can name. `Oracle.java` defines them.

use anyhow::Result;
use millbeck::Windowed;

use crate::case::{Text, unknown};

pub fn shown(text: &Text) -> &str {
    text.as_deref().unwrap_or("~")
}

pub fn window_text(key: &str, window: &Windowed<impl Sized>) -> String {
    format!("{key}@{}-{}", window.start, window.end)
}

pub fn is_even(value: &Text) -> bool {
    value.as_ref().is_some_and(|value| value.len() % 2 == 0)
}

pub fn parts(value: &Text) -> Vec<Text> {
    value.iter().flat_map(|value| value.split('.')).map(|part| Some(part.into())).collect()
}

pub fn joined(left: Option<&Text>, right: Option<&Text>) -> Result<Text> {
    Ok(Some(format!("{}&{}", shown(left.unwrap_or(&None)), shown(right.unwrap_or(&None)))))
}

pub fn merged(_: &Text, left: Text, right: Text) -> Result<Text> {
    Ok(Some(format!("({}|{})", shown(&left), shown(&right))))
}

pub fn added(resets: bool, sum: &Text, value: &Text) -> Result<Text> {
    let reset = resets && value.as_deref() == Some("");
    Ok((!reset).then(|| format!("{}+{}", shown(sum), shown(value))))
}

pub fn subtracted(sum: &Text, value: &Text) -> Result<Text> {
    Ok(Some(format!("{}-{}", shown(sum), shown(value))))
}

pub fn zero() -> Text {
    Some("0".into())
}

pub fn mapper(name: &str) -> Result<fn(&Text, &Text) -> Text> {
    Ok(match name {
        "key" => |key, _| key.clone(),
        "value" => |_, value| value.clone(),
        "const" => |_, _| Some("a".into()),
        "pair" => |key, value| Some(format!("{}.{}", shown(key), shown(value))),
        "prefix" => |_, value| Some(value.as_ref()?.split_once('.')?.0.into()),
        "ifEven" => |_, value| value.clone().filter(|_| is_even(value)),
        _ => return unknown("mapper", name),
    })
}

pub fn predicate(name: &str) -> Result<fn(&Text, &Text) -> Result<bool>> {
    Ok(match name {
        "hasKey" => |key, _| Ok(key.is_some()),
        "hasValue" => |_, value| Ok(value.is_some()),
        "keyA" => |key, _| Ok(key.as_ref().is_some_and(|key| key.starts_with('a'))),
        "even" => |_, value| Ok(is_even(value)),
        _ => return unknown("predicate", name),
    })
}
